import csv
import io
import json
import re
import shutil
import string
import subprocess
import sys

import numpy as np
import pytest
import rank_recordings as example
import soundfile
import torch
import transformers
from huggingface_hub import snapshot_download

import batchrules

# Each with a word in it, and what a wrong transcript has in its place.
SENTENCES = [
    ("Nobody knew the answer to the question!", "answer", "reason"),
    ("My brother works in a small office.", "brother", "sister"),
    ("Please bring the blue book to the library.", "blue", "green"),
]


@pytest.fixture
def model_folder(tmp_path, tiny_speech_model):
    folder = tmp_path / "model"
    tiny_speech_model("wav2vec2").save_pretrained(folder)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def record(path, samples, transcript=None):
    soundfile.write(path, np.random.default_rng(samples).uniform(-1, 1, samples), 16000)
    if transcript is not None:
        path.with_suffix(".txt").write_text(transcript)


def run(capsys, *argv):
    """The printed table, as one dict for each row, and stderr."""
    example.main(list(map(str, argv)))
    out, err = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(out), delimiter="\t", strict=True)), err


def test_scores_are_those_of_each_recording_alone(tmp_path, model_folder, capsys):
    texts = {"a.wav": "HELLO THERE", "b.flac": "IT'S", "c.wav": "SO"}
    for (name, text), samples in zip(texts.items(), (1500, 700, 1100), strict=True):
        record(tmp_path / name, samples, f"{text.capitalize()}!\n")
    with batchrules.audit(strict=True):
        rows, _ = run(capsys, tmp_path, "--model", model_folder)

    model = transformers.AutoModelForCTC.from_pretrained(model_folder)
    model.freeze_feature_encoder()
    processor = transformers.Wav2Vec2Processor.from_pretrained(model_folder)
    want = {}
    for name, text in texts.items():
        audio, rate = soundfile.read(tmp_path / name)
        model.zero_grad()
        with batchrules.disabled():
            options = {"audio": audio, "sampling_rate": rate, "return_tensors": "pt"}
            loss = min(model(**processor(text=t, **options)).loss for t in (text, text + "|"))
            loss.backward()
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        want[name] = loss.item(), torch.nn.utils.get_total_norm(grads).item()
    assert list(rows[0])[:5] == ["rank", "norm", "loss", "file", "transcript"]
    assert len(rows) == len(want)
    for row in rows:
        assert (float(row["loss"]), float(row["norm"])) == pytest.approx(want[row["file"]], 1e-3)
    costs = [float(row["cost"]) for row in rows]
    assert costs == sorted(costs, reverse=True)

    alone, _ = run(capsys, tmp_path, "--model", model_folder, "--no-norm", "--chunk-size=1")
    assert alone == [row | {"norm": ""} for row in rows]


def hearing(scorer, frames):
    """Log-probabilities of a model that is sure of each frame's character. `-` is the blank."""
    labels = torch.tensor([scorer.vocab.get(char, scorer.blank) for char in frames])
    return (20 * torch.eye(32)[labels]).log_softmax(-1)


def labels_of(scorer, text):
    return torch.tensor([scorer.vocab[char] for char in text])


@pytest.mark.parametrize("frames", ["-GO|ON-", "-GO|ON|-", "GO|ON"])
def test_a_right_transcript_costs_nothing_whichever_way_the_model_ends(model_folder, frames):
    scorer = example.Scorer(str(model_folder))
    log_probs = hearing(scorer, frames)
    loss, labels = scorer.best_ending(log_probs, labels_of(scorer, "GO|ON"))
    assert loss < 1e-4 and scorer.worst_word(log_probs, labels).cost == 0


def test_the_worst_word_comes_with_its_time_and_what_was_heard(model_folder):
    scorer = example.Scorer(str(model_folder))
    log_probs = hearing(scorer, "-A-|-BIG--|CAT")
    word = scorer.worst_word(log_probs, labels_of(scorer, "A|BAG|CAT"))
    frame = 20 / 16000
    assert word == pytest.approx(("BAG", 20, 5 * frame, 8 * frame, "BIG"))
    # The transcript leaves out the last word.
    word = scorer.worst_word(log_probs, labels_of(scorer, "A|BIG|"))
    assert (word.text, word.heard) == ("BIG", "BIG CAT")


def test_a_manifest_is_ranked_and_no_cell_is_a_formula_or_breaks_the_table(
    tmp_path, model_folder, capsys
):
    texts = {"=1+1.wav": '"An open quote', "a\tb.wav": "-so", "c.ogg": 'say "when"'}
    for name in texts:
        record(tmp_path / name, 900)
    with open(tmp_path / "list.csv", "w", newline="") as file:
        csv.writer(file).writerows([("clip", "said"), *texts.items(), ("gone.wav", "lost")])
    columns = "--path-column=clip", "--text-column=said"
    rows, err = run(capsys, tmp_path / "list.csv", "--model", model_folder, "--no-norm", *columns)
    want = {"'=1+1.wav": '"An open quote', "a\tb.wav": "'-so", "c.ogg": 'say "when"'}
    assert {row["file"]: row["transcript"] for row in rows} == want
    assert "Skipped line 5: found no audio at" in err and "Ranked 3 of 4" in err
    with pytest.raises(SystemExit, match="no header names a path column"):
        run(capsys, tmp_path / "list.csv")


def test_a_segment_scores_as_a_file_of_its_own_with_times_in_the_whole_file(
    tmp_path, model_folder, capsys
):
    record(tmp_path / "talk.wav", 48000)
    audio, _ = soundfile.read(tmp_path / "talk.wav", dtype="int16")
    segments = {"late": (2.5, 0.1), "first": (0, 0.06), "so": (1, 0.08)}
    (tmp_path / "cut").mkdir()
    lines = ["path,offset,duration,text", "talk.wav,7,1,beyond", "talk.wav,,,whole"]
    for text, (offset, seconds) in segments.items():
        lines.append(f"talk.wav,{offset},{seconds},{text}")
        part = audio[round(offset * 16000) :][: round(seconds * 16000)]
        soundfile.write(tmp_path / f"cut/{text}.wav", part, 16000)
        (tmp_path / f"cut/{text}.txt").write_text(text)
    (tmp_path / "list.csv").write_text("\n".join(lines))
    rows, err = run(capsys, tmp_path / "list.csv", "--model", model_folder, "--max-seconds=1")
    cut, _ = run(capsys, tmp_path / "cut", "--model", model_folder)
    assert len(rows) == 3
    for row, want in zip(rows, cut, strict=True):
        assert (row["file"], row["word"]) == ("talk.wav", want["word"])
        for column in "loss", "norm", "cost":
            assert float(row[column]) == pytest.approx(float(want[column]), 1e-3)
        for column in "start", "end":
            in_segment = float(row[column]) - segments[row["transcript"]][0]
            assert in_segment == pytest.approx(float(want[column]), abs=0.011)
    assert re.search(r"Skipped talk.wav: its segment from 7 s to 8 s .* \(line 2\)", err)
    assert "Skipped talk.wav: 3 s is over --max-seconds 1 (line 3)" in err


@pytest.mark.parametrize("step", ["prepare", "score"])
def test_an_unforeseen_error_costs_only_its_own_recording(
    tmp_path, model_folder, capsys, monkeypatch, step
):
    method = getattr(example.Scorer, step)

    def failing(self, given, *args):
        entries = [given] if step == "prepare" else [each.entry for each in given]
        if any(entry.name == "b.wav" for entry in entries):
            raise MemoryError("no room")
        return method(self, given, *args)

    for name in "abc":
        record(tmp_path / f"{name}.wav", 900, "fine")
    monkeypatch.setattr(example.Scorer, step, failing)
    rows, err = run(capsys, tmp_path, "--model", model_folder, "--no-norm")
    assert {row["file"] for row in rows} == {"a.wav", "c.wav"}
    assert err.count("Skipped") == 1 and "Skipped b.wav: MemoryError: no room" in err


def test_a_model_that_gives_nan_ranks_nothing(tmp_path, model_folder, capsys):
    model = transformers.AutoModelForCTC.from_pretrained(model_folder)
    model.lm_head.bias.data[0] = torch.nan
    model.save_pretrained(model_folder)
    record(tmp_path / "a.wav", 900, "fine")
    with pytest.raises(SystemExit, match="No recording"):
        run(capsys, tmp_path, "--model", model_folder)
    assert "Skipped a.wav: its loss or its gradient is not finite" in capsys.readouterr().err


def test_each_unusable_file_is_named_and_skipped(tmp_path, model_folder, capsys):
    record(tmp_path / "good.wav", 900, "fine")
    record(tmp_path / "alone.wav", 900)
    record(tmp_path / "digits.wav", 900, "room 101")
    record(tmp_path / "short.wav", 110, "book")  # four frames, but the repeat needs a fifth
    record(tmp_path / "click.wav", 3, "a")
    record(tmp_path / "long.wav", 32000, "on and on")
    for name in "broken.wav", "song.mp3":
        (tmp_path / name).write_text("no audio")
    rows, err = run(capsys, tmp_path, "--model", model_folder, "--max-seconds=1")
    assert [row["file"] for row in rows] == ["good.wav"]
    for message in (
        "alone.wav: found no alone.txt",
        "digits.wav: the model cannot spell '1'",
        "short.wav: 0.01 s is too short",
        "click.wav: 0.00 s is too short",
        "long.wav: 2 s is over --max-seconds",
        "broken.wav: cannot read its audio",
        "song.mp3: cannot read its audio",
    ):
        assert f"Skipped {message}" in err
    assert "Ranked 1 of 8 recordings." in err


def test_a_character_that_stdout_cannot_encode_is_escaped(tmp_path, model_folder, capsys):
    record(tmp_path / "a.wav", 900, "fine\u2026")
    sys.stdout.reconfigure(encoding="ascii")
    rows, _ = run(capsys, tmp_path, "--model", model_folder)
    assert rows[0]["transcript"] == r"fine\u2026"


def test_it_fails_with_a_reason_when_nothing_can_be_ranked(tmp_path, model_folder, capsys):
    with pytest.raises(SystemExit, match="no audio file"):
        run(capsys, tmp_path, "--model", model_folder)
    record(tmp_path / "alone.wav", 900)
    with pytest.raises(SystemExit, match=r"No recording .* could be used"):
        run(capsys, tmp_path, "--model", model_folder)


def test_an_unsuitable_model_is_refused(tmp_path, model_folder, tiny_speech_model, capsys):
    record(tmp_path / "a.wav", 900, "fine")
    tiny_speech_model("wav2vec2").base_model.save_pretrained(model_folder)
    with pytest.raises(SystemExit, match="no CTC head"):
        run(capsys, tmp_path, "--model", model_folder)
    transformers.BertConfig().save_pretrained(model_folder)
    with pytest.raises(SystemExit, match="it is a bert model"):
        run(capsys, tmp_path, "--model", model_folder)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng, which speaks, is missing")
def test_the_pretrained_model_names_the_swapped_word(tmp_path, capsys):
    name = "facebook/wav2vec2-base-960h"
    try:
        model = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:  # the hub's clients have no common base class for being offline
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for i, (sentence, word, other) in enumerate(SENTENCES):
        speak = ["espeak-ng", "-v", "en-us", "-s", "150", "-w", tmp_path / f"{i}.wav", sentence]
        subprocess.run(speak, check=True)
        (tmp_path / f"{i}.txt").write_text(sentence.replace(word, other) if i else sentence)
    *wrong, right = run(capsys, tmp_path, "--model", model, "--no-norm")[0]
    assert right["file"] == "0.wav" and float(right["loss"]) < 2
    named = {(row["heard"].lower(), row["word"].lower()) for row in wrong}
    assert named == {(word, other) for _, word, other in SENTENCES[1:]}
