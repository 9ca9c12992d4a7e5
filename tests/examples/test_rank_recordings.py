import json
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

SENTENCES = [
    "The morning train was late again.",
    "It's cold outside, so take your coat.",
    "Please bring the blue book to the library.",
    "We walked along the river, after dinner.",
    "Nobody knew the answer to the question!",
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
    names, *rows = (line.split("\t") for line in out.splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows], err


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
            inputs = processor(audio=audio, text=text, sampling_rate=rate, return_tensors="pt")
            model(**inputs).loss.backward()
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        want[name] = torch.nn.utils.get_total_norm(grads).item()
    assert [row["file"] for row in rows] == sorted(want, key=want.get, reverse=True)
    assert {row["file"]: float(row["norm"]) for row in rows} == pytest.approx(want, rel=1e-3)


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
        "song.mp3: convert it",
    ):
        assert f"Skipped {message}" in err
    assert "Ranked 1 of 8 recordings." in err


def test_a_character_that_stdout_cannot_encode_is_escaped(tmp_path, model_folder, capsys):
    record(tmp_path / "a.wav", 900, "fine\u2026")
    sys.stdout.reconfigure(encoding="ascii")
    rows, _ = run(capsys, tmp_path, "--model", model_folder)
    assert rows[0]["transcript"] == r"fine\u2026"


def test_it_fails_with_a_reason_when_nothing_can_be_ranked(tmp_path, model_folder, capsys):
    with pytest.raises(SystemExit, match="no WAV or FLAC file"):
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
def test_the_pretrained_model_ranks_a_wrong_transcript_first(tmp_path, capsys):
    name = "facebook/wav2vec2-base-960h"
    try:
        model = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:  # the hub's clients have no common base class for being offline
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for i, sentence in enumerate(SENTENCES):
        speak = ["espeak-ng", "-v", "en-us", "-s", "150", "-w", tmp_path / f"{i}.wav", sentence]
        subprocess.run(speak, check=True)
        (tmp_path / f"{i}.txt").write_text(sentence)
    (tmp_path / "2.txt").write_text("She sells fresh bread at the market.")
    rows, _ = run(capsys, tmp_path, "--model", model)
    assert len(rows) == len(SENTENCES)
    assert rows[0]["file"] == "2.wav"
