import pytest
from speech_files import Unusable
from speech_manifests import Columns, read_manifest

WANT = [("a.wav", "Oui, café."), ("b.wav", "Two lines")]


@pytest.fixture
def read(tmp_path):
    """Each row of a manifest as its name, and its transcript or its fault."""
    (tmp_path / "clips").mkdir()
    for name in "a.wav", "b.wav", "clips/c.mp3":
        (tmp_path / name).touch()

    def read(text, *columns, encoding="utf-8", folder=None):
        (tmp_path / "manifest").write_bytes(text.encode(encoding))
        entries = read_manifest(tmp_path / "manifest", Columns(*columns), folder)
        assert all(entry.fault or entry.path.is_file() for entry in entries)
        return [(entry.name, entry.fault or entry.transcript) for entry in entries]

    return read


@pytest.mark.parametrize(
    "text",
    [
        'path,text\na.wav,"Oui, café."\nb.wav,"Two\nlines"',
        'File name;Speaker;Transcript\r\na.wav;Ann;Oui, café.\r\n;;\r\nb.wav;;"Two\r\nlines"\r\n',
        "sep=;\nMy clips\n\n;path;text;\n;a.wav;Oui, café.;\n;path;text;\n;b.wav;Two lines\n",
        'path, text, length\ra.wav, "Oui, café.", 1.5\r b.wav , Two lines , 2\r',
        'sentence\tpath\tage\nOui, café.\ta.wav\t30\n"Two\nlines"\tb.wav\t40\n',
        "audio|text|speaker\na.wav|Oui, café.|Ann\nb.wav|Two lines|Bo\n",
        '{"audio_filepath": "a.wav", "duration": 1, "text": "Oui, café."}\r\n\r\n'
        '{"sentence": "Two\\nlines", "audio": {"path": "b.wav"}, "offset": 0}',
    ],
    ids=["CSV", "semicolons", "title", "typed", "TSV", "bars", "JSON lines"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_manifest_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text, encoding=encoding) == WANT


def test_common_voices_bare_quotes_take_in_no_other_row(read):
    sentences = ['"It opens', 'and closes."', '"No," she said.', '"Never closed']
    rows = [f"id\tc.mp3\t9f\t{sentence}\t2\t\n" for sentence in sentences]
    header = "client_id\tpath\tsentence_id\tsentence\tup_votes\tage\n"
    assert read(header + "".join(rows)) == [("c.mp3", sentence) for sentence in sentences]


def test_a_quoted_cell_may_have_commas_on_each_of_its_lines(read):
    assert read('path,text\na.wav,"So, yes,\nand, no"\n') == [("a.wav", "So, yes, and, no")]


def test_paths_may_be_absolute_from_another_system_or_in_another_folder(read, tmp_path):
    (tmp_path / "\u00e9.wav").touch()
    for name in str(tmp_path / "a.wav"), "clips\\c.mp3", "e\u0301.wav":
        assert read(f"path,text\n{name},hi") == [(name, "hi")]
    [(_, fault)] = read("path,text\na.wav,hi", folder=tmp_path / "clips")
    assert fault == f"found no audio at {tmp_path / 'clips/a.wav'}"


def test_columns_may_be_named(read):
    assert read("path,text,fixed\na.wav,old,new", None, "Fixed") == [("a.wav", "new")]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("gone.wav,hi", "found no audio at"),
        ("clips,hi", "found no audio at"),
        (",hi", "it names no audio file"),
        ("b.wav,well, hi", "it has more cells than the header"),
        ('{"path": "b.wav", "text": "cut of', "it is not one JSON object"),
        ('{"path": "b.wav"}', "it lacks a path column"),
        ('{"path": null, "text": "hi"}', "it names no audio file"),
        ('{"path": "b.wav", "text": 7}', "the transcript of b.wav is not text"),
        ('{"path": "b.wav", "text": "hi", "offset": "soon"}', "its offset 'soon' is not a time"),
    ],
)
def test_a_bad_line_is_reported_and_the_others_are_kept(read, line, fault):
    good = '{"path": "a.wav", "text": "hi"}'
    start, good = ("", good) if line.startswith("{") else ("path,text", "a.wav,hi")
    first, (place, reason), last = read("\n".join([start, good, line, good]))
    assert first == last == ("a.wav", "hi") and place == "line 3" and reason.startswith(fault)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header names"),
        ("a.wav,hi", "no header names .* --path-column"),
        ("\0".join("path,text\na.wav,hi"), "no header names .* UTF-8"),  # UTF-16 with no mark
        ("path,text\n", "it lists no recording"),
        ("path,text,Text\na.wav,hi,ho", "more than one column named text"),
        ('[{"path": "a.wav", "text": "hi"}]', "one object on each line"),
    ],
)
def test_a_manifest_whose_columns_are_unclear_is_refused(read, text, message):
    with pytest.raises(Unusable, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        '{"audio_filepath": "a.wav", "offset": 1.25, "duration": 2, "text": "hi"}',
        '{"audio": {"path": "a.wav", "start": 1.25, "end": 3.25}, "text": "hi"}',
        '{"wav": {"file": "a.wav", "start": 10000, "stop": 26000}, "duration": 2, "text": "hi"}',
        "path,offset,duration,text\na.wav,1.25,2,hi",
        "File;Start (s);End (s);Text\na.wav;1,250;3,250;hi",
        "text\tbegin_time\tend_time\tpath\nhi\t1.25\t3.25\ta.wav",
        "audio|start_ms|end_ms|text\na.wav|1250|3250|hi",
    ],
)
def test_a_row_of_any_format_may_name_a_segment(tmp_path, text):
    (tmp_path / "a.wav").touch()
    (tmp_path / "manifest").write_text(text)
    [entry] = read_manifest(tmp_path / "manifest", Columns())
    assert entry.segment.locate(10, 8000) == (1.25, 3.25)
    [entry] = read_manifest(tmp_path / "manifest", Columns(whole_files=True))
    assert entry.segment.locate(10, 8000) == (0, None)
