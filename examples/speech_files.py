"""Read recordings and transcripts as people keep them."""

import functools
import io
import itertools
import logging
import os
import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from bs4 import UnicodeDammit
from scipy.signal import resample_poly
from speech_segments import Segment

# What counts as a recording in a folder. Most of libsndfile's formats are named as their suffix.
AUDIO = {f".{name.lower()}" for name in soundfile.available_formats().keys() - {"RAW"}}
AUDIO |= {".aif", ".aifc", ".gsm", ".iff", ".oga", ".opus", ".sf", ".snd", ".sph", ".vox"}
AUDIO |= {".aac", ".m4a", ".webm", ".wma"}  # it cannot read these, so they are reported
UNKNOWN_LENGTH = 2**63 - 1  # as libsndfile counts frames
HIGHEST_RATE = 768_000
SPOKEN_PUNCTUATION = "#%&@§"
APOSTROPHES = dict.fromkeys(map(ord, "\u2018\u2019\u02bc\u00b4`"), "'")

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns about an empty file


class Unusable(Exception):
    """Says why a recording has to be skipped."""


class Entry(NamedTuple):
    """A recording with its transcript on one line, or the reason why it cannot be used."""

    name: str  # in the table and in messages
    path: Path | None = None
    transcript: str = ""
    fault: str = ""
    segment: Segment = Segment()
    line: int | None = None  # in the manifest


class Corpus:
    """The recordings under a folder.

    The transcript of x.wav is x.txt, x.lab or x.wav.txt beside it or, as in LibriSpeech, the line
    that starts with x in a *.trans.txt beside it. Names match in any letter case.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.recordings: list[Path] = []
        self._texts: dict[Path, list[Path]] = defaultdict(list)  # by _key
        self._listings: dict[Path, list[Path]] = defaultdict(list)  # by folder
        self._listing = functools.cache(_read_listing)
        for path in _visible_files(folder):
            if path.suffix.lower() in AUDIO:
                self.recordings.append(path)
            elif path.name.lower().endswith(".trans.txt"):
                self._listings[path.parent].append(path)
            elif path.suffix.lower() in (".txt", ".lab"):
                self._texts[_key(path.with_suffix(""))].append(path)

    def entries(self) -> list[Entry]:
        """One for each recording, then one for each line of a listing that has no recording."""
        entries, keys = [], set()
        for path in self.recordings:
            keys |= {_key(path.with_suffix("")), _key(path)}
            name = str(path.relative_to(self.folder))
            try:
                entries.append(Entry(name, path, self.transcript(path)))
            except Unusable as reason:
                entries.append(Entry(name, path, fault=str(reason)))
        for path in itertools.chain.from_iterable(self._listings.values()):
            name = str(path.relative_to(self.folder))
            try:
                unmatched = [key for key in self._listing(path) if key not in keys]
                entries += [Entry(name, fault=f"found no audio for {k.name}") for k in unmatched]
            except Unusable as reason:
                entries.append(Entry(name, fault=str(reason)))
        return entries

    def transcript(self, recording: Path) -> str:
        """The recording's transcript, on one line."""
        keys = _key(recording.with_suffix("")), _key(recording)
        found = [(path, read_text(path)) for key in keys for path in self._texts.get(key, ())]
        for path in self._listings.get(recording.parent, ()):
            found += [(path, text) for key in keys for text in self._listing(path).get(key, ())]
        texts = {" ".join(text.split()) for _, text in found}
        if not texts:
            raise Unusable(f"found no {recording.stem}.txt, and no line for it in a *.trans.txt")
        if len(texts) > 1:
            raise Unusable(f"its transcripts differ: {', '.join(path.name for path, _ in found)}")
        return texts.pop()


def _read_listing(path: Path) -> dict[Path, list[str]]:
    texts = defaultdict(list)
    for line in read_text(path).splitlines():
        if cells := line.lstrip("\ufeff").split(maxsplit=1):  # joining files leaves BOMs inside
            name, rest = (*cells, "")[:2]
            texts[_key(path.parent / name)].append(rest.split("\t")[0])  # without further columns
    return texts


def _visible_files(folder: Path) -> list[Path]:
    """Through links too, but without hidden files, such as the ._x.wav that macOS leaves."""
    files, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _key(path: Path) -> Path:
    return path.parent / unicodedata.normalize("NFC", path.name).casefold()


def read_text(path: Path) -> str:
    """A file in UTF-8, in UTF-16 or UTF-32 with a byte-order mark, or else in Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Unusable(f"cannot read {path.name}: {error.strerror}") from error
    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup


def spell(text: str, vocab: Mapping[str, int], space: str = "|") -> list[int]:
    """A transcript as labels. Letter case, punctuation and accents give way to the vocabulary."""
    text = unicodedata.normalize("NFKC", text.translate(APOSTROPHES))
    text = re.sub(r"(?<!\w)'(.+?)'(?!\w)", r"\1", text)  # quotation marks, not apostrophes
    text = re.sub(r"\[[\w -]+\]|<\w+>", " ", text)  # [noise] and <sil> are not spoken
    words = "".join(_spell_character(char, vocab, space) for char in text).split()
    if not any(char.isalnum() for word in words for char in word):
        raise Unusable("its transcript has no words")
    return [vocab[char] for char in space.join(words)]


def _spell_character(char: str, vocab: Mapping[str, int], space: str) -> str:
    category = unicodedata.category(char)
    if char in "\0\ufffd":
        raise Unusable("its transcript has bytes that are not text; save it as UTF-8")
    if char.isspace() or char == space:
        return " "
    bare = "".join(c for c in unicodedata.normalize("NFD", char) if not unicodedata.combining(c))
    for form in char, char.upper(), char.lower(), bare, bare.upper(), bare.lower():
        if all(c in vocab for c in form):
            return form
    if char == "'" or category in ("Cf", "Cc"):  # invisible, as a soft hyphen is
        return ""
    if category.startswith("P") and char not in SPOKEN_PUNCTUATION:
        return " "
    # Dropping it would make a right transcript look wrong.
    remedy = "choose a model that has it" if char.isalpha() else "write it out in words"
    raise Unusable(f"the model cannot spell {char!r}; {remedy}")


def duration(path: Path) -> float:
    """In seconds."""
    return length_and_rate(path)[0]


def length_and_rate(path: Path) -> tuple[float, int]:
    """In seconds and hertz. A file that was written to a pipe is decoded to find its length."""
    with _open(path) as file:
        frames = len(_decode(path)[0]) if file.frames == UNKNOWN_LENGTH else file.frames
        return frames / file.samplerate, file.samplerate


def read_audio(path: Path, rate: int, start: float = 0, end: float | None = None) -> np.ndarray:
    """Mono float32 samples at `rate`, from `start` to `end` in seconds."""
    samples, own_rate = _decode(path)
    last = len(samples) if end is None else round(end * own_rate)
    if last > len(samples):
        raise Unusable(f"its audio breaks off at {len(samples) / own_rate:g} s")
    samples = np.array(samples[round(start * own_rate) : last])
    if not np.isfinite(samples).all():
        raise Unusable("its audio has samples that are not finite")
    if not samples.any():
        raise Unusable("its audio is empty or silent")
    return resample_poly(samples, rate, own_rate).astype(np.float32)


def _decode(path: Path) -> tuple[np.ndarray, int]:
    """The whole file in mono, and its rate. GSM cannot seek, and MP3 and Ogg seek inexactly."""
    status = path.stat()
    return _decode_once(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=1)
def _decode_once(path: Path, *version: int) -> tuple[np.ndarray, int]:
    """The samples stay on disk, since a file with many segments may last for hours."""
    with _open(path) as file, tempfile.TemporaryFile() as decoded:
        try:
            while len(block := file.read(2**16, dtype="float32", always_2d=True)):
                decoded.write(block.mean(axis=1).tobytes())
        except soundfile.LibsndfileError as error:
            raise Unusable(f"its audio is damaged: {error.error_string}") from error
        if not decoded.tell():
            raise Unusable("its audio is empty or silent")
        decoded.flush()
        return np.memmap(decoded, np.float32, "r"), file.samplerate


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which fails in a file of unknown length."""
        return False


def _open(path: Path) -> soundfile.SoundFile:
    if path.suffix.lower() == ".raw":
        raise Unusable("its audio has no header to give its rate; convert it to WAV or FLAC")
    if not path.is_file():  # opening a named pipe would wait for ever
        raise Unusable("cannot read its audio: it is a broken link, or not a regular file")
    try:
        file = _Stream(os.fsencode(path) if os.name == "posix" else path)
        if file.frames == 0 and file.format in ("WAV", "WAVEX"):
            file.close()  # A recorder that was cut off leaves 0 for the size of the data.
            data = path.read_bytes().replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1)
            file = _Stream(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        raise Unusable(f"cannot read its audio: {error.error_string}") from error
    if file.samplerate > HIGHEST_RATE:  # resampling it could take all memory
        file.close()
        raise Unusable(f"its audio is damaged: the header gives a rate of {file.samplerate} Hz")
    return file
