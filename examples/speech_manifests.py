"""Read a manifest: a table or a JSON-lines file with recordings' paths, transcripts and times."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from speech_files import Entry, Unusable, read_text
from speech_segments import Segment, read_segment

# Of several in one manifest, the earliest here is used.
PATH_COLUMNS = [
    *("audio_filepath", "audio_path", "audio_file", "wav_filename", "wav_path", "file_path"),
    *("path", "file_name", "audio", "wav", "file", "recording"),
]
TEXT_COLUMNS = ["text", "sentence", "transcript", "transcription", "normalized_text"]


class Cells(NamedTuple):
    path: object
    text: object
    others: list[tuple[str, object]]  # each with its column's name
    decimal_comma: bool = False


Row = tuple[int, Cells | str]  # a line's number, and its cells or its fault


class Columns:
    """How to read the columns. In a name, letter case, spaces and punctuation do not count."""

    def __init__(
        self,
        path: str | None = None,
        text: str | None = None,
        time_unit: str | None = None,
        whole_files: bool = False,
    ) -> None:
        self.time_unit, self.whole_files = time_unit, whole_files
        self.names = [path] if path else PATH_COLUMNS, [text] if text else TEXT_COLUMNS

    def find(self, header: Sequence[str]) -> tuple[int, int] | None:
        """Where the path and the text are, if both are there."""
        keys, places = list(map(_key, header)), []
        for names in self.names:
            if not (found := [name for name in names if _key(name) in keys]):
                return None
            places.append(found[0])
        for name in places:
            if keys.count(_key(name)) > 1:
                raise Unusable(f"it has more than one column named {name}")
        return keys.index(_key(places[0])), keys.index(_key(places[1]))

    def segment(self, row: Cells) -> Segment:
        return read_segment(
            [] if self.whole_files else row.others, self.time_unit, row.decimal_comma
        )

    def __str__(self) -> str:
        path, text = (", ".join(names) for names in self.names)
        return f"a path column ({path}) and a text column ({text})"


def _key(name: str) -> str:
    return re.sub(r"[^\w\0]|_", "", name).casefold() or name


def read_manifest(
    manifest: Path, columns: Columns, audio_folder: Path | None = None
) -> list[Entry]:
    """One entry for each row. Paths start at the manifest, or at clips/ as in Common Voice."""
    text = read_text(manifest)
    is_json = re.match(r"\s*(\{|\[\s*\{)", text) or manifest.suffix.lower() == ".jsonl"
    rows = list(_json_rows(text, columns) if is_json else _table_rows(text, columns))
    if not rows:
        raise Unusable("it lists no recording")
    folders = [audio_folder] if audio_folder else [manifest.parent, manifest.parent / "clips"]
    return [_entry(number, row, columns, folders) for number, row in rows]


def _entry(line: int, row: Cells | str, columns: Columns, folders: list[Path]) -> Entry:
    place = f"line {line}"
    if isinstance(row, str):
        return Entry(place, fault=row)
    name, text = row.path, row.text
    if not isinstance(name, str) or not name.strip():
        return Entry(place, fault="it names no audio file")
    name = name.strip()
    if not isinstance(text, str):
        return Entry(place, fault=f"the transcript of {name} is not text")
    try:
        segment = columns.segment(row)
    except ValueError as reason:
        return Entry(place, fault=str(reason))
    # A manifest from Windows has backslashes, and macOS writes an accent apart from its letter.
    others = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    for path in (folder / spelling for spelling in (name, *others) for folder in folders):
        if os.path.isfile(path):
            return Entry(name, path, " ".join(text.split()), segment=segment, line=line)
    return Entry(place, fault=f"found no audio at {folders[0] / name}")


def _json_rows(text: str, columns: Columns) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        raise Unusable("it is one JSON array; write one object on each line")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.lstrip("\ufeff").strip()):  # joining files leaves byte-order marks
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield number, f"it is not one JSON object ({getattr(error, 'msg', error)})"
            continue
        if not isinstance(record, dict) or not (places := columns.find(list(record))):
            yield number, f"it lacks {columns}"
        else:
            row = _named(list(record), list(record.values()), places)
            if isinstance(audio := row.path, dict):  # as Hugging Face and SpeechBrain nest it
                path = audio.get("path", audio.get("file"))
                row = Cells(path, row.text, [*row.others, *audio.items()])
            yield number, row


def _named(names: list[str], values: Sequence[object], places: tuple[int, int]) -> Cells:
    others = [cell for i, cell in enumerate(zip(names, values, strict=False)) if i not in places]
    return Cells(values[places[0]], values[places[1]], others)


def _table_rows(text: str, columns: Columns) -> Iterator[Row]:
    """The header is the first line that names both columns, and so it also tells the delimiter."""
    lines = list(io.StringIO(text, newline=None))
    for start, line in enumerate(lines[:100]):
        for delimiter in "\t,;|":
            header = _cells(line, delimiter)
            if places := columns.find(header):
                yield from _body(lines, start + 1, delimiter, header, places)
                return
    raise Unusable(
        f"no header names {columns}. See --path-column and --text-column. "
        "Save a workbook as CSV, and text as UTF-8"
    )


def _body(
    lines: list[str], start: int, delimiter: str, header: list[str], places: tuple[int, int]
) -> Iterator[Row]:
    while start < len(lines):
        cells, count = _record(lines, start, delimiter, len(header))
        number, start = start + 1, start + count
        if not "".join(cells).strip() or list(map(_key, cells)) == list(map(_key, header)):
            continue
        if "".join(cells[len(header) :]).strip():
            yield number, f"it has more cells than the header; quote a text that has {delimiter!r}"
        else:
            cells += [""] * (len(header) - len(cells))
            yield number, _named(header, cells, places)._replace(decimal_comma=delimiter == ";")


def _record(lines: list[str], start: int, delimiter: str, width: int) -> tuple[list[str], int]:
    """The cells of the row that starts at this line, and how many lines it takes.

    A spreadsheet quotes a cell that has a line break. Common Voice quotes nothing, and there a
    sentence that opens with a quotation mark must not take in the rows below.
    """
    plain = lines[start].rstrip("\n").split(delimiter)
    rest = (lines[i] for i in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return plain, 1
    if delimiter in "\t|" and reader.line_num > 1:
        ends = lines[start], lines[start + reader.line_num - 1]
        if all(len(line.split(delimiter)) >= width for line in ends):  # each is a whole row
            return plain, 1
    return cells, reader.line_num


def _cells(line: str, delimiter: str) -> list[str]:
    return _record([line], 0, delimiter, 0)[0]
