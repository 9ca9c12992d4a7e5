import re

import find_bad_transcripts as example
import pytest
import torch
from digit_lines import Reader, make_lines
from matplotlib.image import imread

import batchrules


def test_it_finds_the_wrong_transcripts_and_draws_them(tmp_path, capsys):
    picture = tmp_path / "suspects.png"
    example.main(["--lines=1000", "--corrupt=10", "--steps=400", f"--picture={picture}"])
    found = int(re.search(r"Found (\d+) of the 10", capsys.readouterr().out)[1])
    assert found >= 5  # chance would find 0.1
    assert imread(picture).std() > 0


def test_the_norms_equal_a_loop_over_stock(no_fallback):
    reader, lines = Reader().double(), make_lines(9)
    lines = lines._replace(images=lines.images.double())
    with batchrules.disabled():
        want = example.norms_by_loop(reader, lines)
    torch.testing.assert_close(example.norms_by_vmap(reader, lines), want)


def test_exactly_the_reported_transcripts_are_corrupted():
    lines = make_lines(200)
    before = lines.transcripts()
    corrupted = example.corrupt(lines, 150)
    after = lines.transcripts()
    assert [a != b for a, b in zip(before, after, strict=True)] == corrupted.tolist()
    assert corrupted.sum() == 150
    assert [len(text) for text in after] == lines.lengths.tolist()


@pytest.mark.parametrize("option", ["--corrupt=0", "--lines=3", "--steps=0", "--picture=no/x.png"])
def test_a_bad_option_is_named_before_any_work(option, capsys):
    with pytest.raises(SystemExit):
        example.main([option])
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]
