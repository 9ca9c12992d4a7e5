import os
import string

import numpy as np
import pytest
import soundfile
from speech_files import Corpus, Unusable, duration, read_audio, read_text, spell

LETTERS = "|'" + string.ascii_uppercase


def spelt(text, letters=LETTERS):
    return "".join(letters[i] for i in spell(text, {c: i for i, c in enumerate(letters)}))


def corpus(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return Corpus(folder)


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("Hello, World!", "HELLO|WORLD"),
        ("  two\r\nlines\tand\u00a0spaces \x1a", "TWO|LINES|AND|SPACES"),
        ("It\u2019s \u201cwell-known\u201d\u2014isn't it\u2026", "IT'S|WELL|KNOWN|ISN'T|IT"),
        ("'Don't,' she said", "DON'T|SHE|SAID"),
        ("the dogs' bowls", "THE|DOGS'|BOWLS"),
        ("caf\u00e9 cafe\u0301 \ufb01ne Stra\u00dfe", "CAFE|CAFE|FINE|STRASSE"),
        ("<sil> yes [door slams] (quietly)", "YES|QUIETLY"),
        ("\ufeffsoft\u00adly", "SOFTLY"),
    ],
)
def test_case_punctuation_and_accents_give_way_to_the_vocabulary(text, want):
    assert spelt(text) == want


def test_what_the_vocabulary_has_is_kept():
    assert spelt("L'\u00c9T\u00c9-2", letters="|lt\u00e9e-2") == "l\u00e9t\u00e9-2"


@pytest.mark.parametrize("text", ["room 5", "you & me", "$ each", "\u0434\u0430"])
def test_what_is_spoken_but_cannot_be_spelt_is_refused(text):
    with pytest.raises(Unusable, match="cannot spell"):
        spelt(text)


@pytest.mark.parametrize("text", ["", " \n", "...", "'"])
def test_a_transcript_needs_words(text):
    with pytest.raises(Unusable, match="no words"):
        spelt(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["caf\u00e9\u2019s", "Stra\u00dfe", "was \u00bd", "a", "ok\x1a"])
def test_text_is_read_in_common_encodings_however_short(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


def test_an_empty_file_is_empty_text(tmp_path, caplog):
    (tmp_path / "a.txt").touch()
    assert read_text(tmp_path / "a.txt") == "" and not caplog.records


@pytest.mark.parametrize("data", ["hello".encode("utf-16-le"), b"a\x81b"])
def test_text_of_unknown_encoding_is_refused(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(Unusable, match="save it as UTF-8"):
        spelt(read_text(tmp_path / "a.txt"))


def test_a_listing_reports_a_line_with_no_audio_and_leaves_out_further_columns(tmp_path):
    files = {"a.wav": "", "b.ogg": "", "all.trans.txt": "a\tone two\tAnn\nb three\t1.5\nc four\n"}
    assert [(e.name, e.transcript, e.fault) for e in corpus(tmp_path, files).entries()] == [
        ("a.wav", "one two", ""),
        ("b.ogg", "three", ""),
        ("all.trans.txt", "", "found no audio for c"),
    ]


def test_transcripts_are_found_beside_recordings_and_in_librispeech_listings(tmp_path):
    files = {
        **{"a.wav": "", "a.txt": "one\r\ntwo\r\n", "._a.wav": "", ".cache/x.wav": ""},
        **{"B.WAV": "", "b.TXT": "upper", "c.v2.flac": "", "c.v2.lab": "dotted"},
        **{"d.wav": "", "d.wav.txt": "doubled", "other/a.wav": "", "other/a.txt": "other"},
        **{"19/198/19-198-0001.flac": "", "19/198/19-198-0002.flac": ""},
        "19/198/19-198.trans.txt": "\n19-198-0001 FIRST LINE\r\n\ufeff19-198-0002.flac\tSECOND\n",
    }
    found = corpus(tmp_path, files)
    want = ["FIRST LINE", "SECOND", "upper", "one two", "dotted", "doubled", "other"]
    assert [found.transcript(path) for path in found.recordings] == want


def test_linked_folders_are_read_once(tmp_path):
    corpus(tmp_path, {"data/a.wav": "", "set/b.wav": ""})
    (tmp_path / "set/linked").symlink_to(tmp_path / "data")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert [path.name for path in Corpus(tmp_path / "set").recordings] == ["b.wav", "a.wav"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.txt": "x"}, "found no a.txt"),
        ({"a.txt": "x", "all.trans.txt": "a y"}, "differ: a.txt, all.trans.txt"),
        ({"all.trans.txt": "a x\na y"}, "differ"),
    ],
)
def test_a_missing_or_ambiguous_transcript_is_refused(tmp_path, files, message):
    with pytest.raises(Unusable, match=message):
        corpus(tmp_path, files).transcript(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains"),
    [
        ("a.wav", 16000, "PCM_16", [0.5]),
        ("a.WAV", 8000, "FLOAT", [0.5]),
        ("a.wav", 22050, "PCM_24", [0.0, 1.0]),
        ("\u00e9 a.flac", 44100, "PCM_16", [0.75, 0.25]),
    ],
)
def test_audio_comes_out_mono_at_the_rate_asked_for(tmp_path, name, rate, subtype, gains):
    tone = lambda rate: np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype)
    assert duration(tmp_path / name) == 1
    got = read_audio(tmp_path / name, 16000)
    np.testing.assert_allclose(got[100:-100], tone(16000)[100:-100] / 2, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.mp3", "MP3"), ("a.ogg", "OGG"), ("a.aif", "AIFF"), ("a.sph", "NIST"), ("a.au", "AU")],
)
def test_other_formats_are_found_and_read(tmp_path, name, kind):
    tone = np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 2
    soundfile.write(tmp_path / name, tone, 16000, format=kind)
    [path] = Corpus(tmp_path).recordings
    assert duration(path) == 1
    np.testing.assert_allclose(read_audio(path, 16000)[2000:-2000], tone[2000:-2000], atol=0.05)


def test_audio_with_no_header_is_refused(tmp_path):
    (tmp_path / "a.raw").write_bytes(bytes(100))
    with pytest.raises(Unusable, match="no header"):
        duration(tmp_path / "a.raw")


@pytest.mark.parametrize(
    ("samples", "message"), [([], "empty"), ([0.0, 0.0], "silent"), ([0.5, np.nan], "not finite")]
)
def test_audio_with_nothing_to_hear_is_refused(tmp_path, samples, message):
    soundfile.write(tmp_path / "a.wav", np.array(samples), 16000, "FLOAT")
    with pytest.raises(Unusable, match=message):
        read_audio(tmp_path / "a.wav", 16000)


def test_a_truncated_flac_is_refused(tmp_path):
    path = tmp_path / "a.flac"
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, 20000), 16000)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(Unusable, match="damaged"):
        read_audio(path, 16000)


SWEEP = np.sin(np.linspace(0.05, 0.5, 80000).cumsum()) / 2  # ten seconds at 8 kHz


@pytest.mark.parametrize(
    ("name", "place", "size"),
    [("a.flac", 22, bytes(4)), ("a.wav", 40, bytes(4)), ("a.wav", 40, b"\xff" * 4)],
)
def test_a_file_that_does_not_say_its_length_is_read_to_its_end(tmp_path, name, place, size):
    soundfile.write(path := tmp_path / name, SWEEP, 8000)
    data = path.read_bytes()
    path.write_bytes(data[:place] + size + data[place + 4 :])
    assert duration(path) == 10
    np.testing.assert_allclose(read_audio(path, 8000), SWEEP, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "coding"),
    [
        ("a.wav", "WAV", "PCM_16"),
        ("a.wav", "WAV", "GSM610"),
        ("a.gsm", "RAW", "GSM610"),
        ("a.wav", "WAV", "NMS_ADPCM_32"),
        ("a.mp3", "MP3", None),
        ("a.ogg", "OGG", None),
    ],
)
def test_segments_are_read_in_any_order_though_the_format_cannot_seek(tmp_path, name, kind, coding):
    soundfile.write(tmp_path / name, SWEEP, 8000, coding, format=kind)
    [path] = Corpus(tmp_path).recordings
    assert duration(path) == 10
    for start, end in (8, 9), (3.5, 4), (9, None), (0, None):
        want = SWEEP[int(start * 8000) : end and end * 8000]
        assert np.abs(read_audio(path, 8000, start, end) - want).mean() < 0.03


def test_a_segment_is_judged_by_its_own_samples(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.repeat([0, 0.5, np.nan], 8000), 8000, "FLOAT")
    assert (read_audio(path, 8000, 1, 2) == 0.5).all()
    for start, end, message in (0, 1, "silent"), (2, 3, "not finite"), (1, 4, "breaks off at 3 s"):
        with pytest.raises(Unusable, match=message):
            read_audio(path, 8000, start, end)


def test_a_file_that_would_take_all_memory_or_time_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", SWEEP, 1_000_000_007)
    with pytest.raises(Unusable, match="a rate of 1000000007 Hz"):
        duration(tmp_path / "a.wav")
    os.mkfifo(tmp_path / "b.wav")
    with pytest.raises(Unusable, match="not a regular file"):
        duration(tmp_path / "b.wav")
