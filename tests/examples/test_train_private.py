import re

import numpy as np
import pytest
import torch
import train_private as example
from digit_lines import Reader, make_lines
from opacus.accountants import PRVAccountant
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import batchrules

SMALL = ["--lines=64", "--batch=8", "--steps=3", "--noise=2", "--delta=1e-3"]


def mechanism(lines, batch, noise=0.0):
    """A PrivateGradient, and a list that collects the batches it draws."""
    reader = Reader(channels=16)
    gradient = example.PrivateGradient(reader, lines, batch, max_norm=0.5, noise=noise, seed=0)
    batches, clipped_sum = [], gradient.clipped_sum
    gradient.clipped_sum = lambda params, share: batches.append(share) or clipped_sum(params, share)
    return reader, gradient, batches


def test_the_clipped_sum_is_divided_by_the_expected_batch_size(no_fallback):
    reader, gradient, batches = mechanism(make_lines(40), batch=10)
    got = gradient()
    (drawn,) = batches
    assert len(drawn.images) not in (0, 10)
    with batchrules.disabled():
        losses = reader.losses(dict(reader.named_parameters()), drawn)
        rows = [torch.autograd.grad(x, reader.parameters(), retain_graph=True) for x in losses]
    rows = list(map(parameters_to_vector, rows))
    assert_close(got, sum(row * min(1, 0.5 / row.norm()) for row in rows) / 10)


def test_each_line_is_sampled_by_its_own_coin():
    lines = make_lines(20)._replace(widths=torch.arange(20))
    _, gradient, _ = mechanism(lines, batch=5)
    taken = []

    def record(params, share):
        taken.append(np.bincount(share.widths, minlength=20))
        return batchrules.clipped_grad(torch.dot, 1.0)(params, torch.zeros(0))

    gradient.clipped_sum = record
    for _ in range(2000):
        gradient()
    assert np.max(taken) == 1
    assert np.mean(taken, axis=0) == pytest.approx(0.25, abs=0.04)
    assert np.cov(np.transpose(taken)) == pytest.approx(0.25 * 0.75 * np.eye(20), abs=0.02)
    assert np.sum(taken, axis=1).var() == pytest.approx(20 * 0.25 * 0.75, rel=0.1)


def test_an_empty_batch_gets_fresh_noise_of_the_stated_size():
    _, gradient, batches = mechanism(make_lines(40), batch=4, noise=3.0)
    gradient.sample_rate = 0
    first, second = gradient(), gradient()
    assert [len(batch.images) for batch in batches] == [0, 0]
    assert first.std().item() == pytest.approx(3.0 * 0.5 / 4, rel=0.05)
    assert abs(torch.cosine_similarity(first, second, dim=0)) < 0.1


def test_it_reports_the_accountants_epsilon_and_draws_a_new_seed_each_run(tmp_path, capsys):
    for name in "ab":
        example.main([*SMALL, f"--save={tmp_path / name}"])
    first, second = (parameters_to_vector(torch.load(tmp_path / name).values()) for name in "ab")
    assert not torch.allclose(first, second)
    accountant = PRVAccountant()
    accountant.history = [(2.0, 8 / 64, 3)]
    printed = re.search(r"epsilon = (\S+)", capsys.readouterr().out)[1]
    assert printed == f"{accountant.get_epsilon(1e-3):.2f}"


@pytest.mark.slow
def test_two_processes_make_the_same_updates_as_one(tmp_path, torchrun):
    example.main([*SMALL, "--seed=7", f"--save={tmp_path / 'one'}"])
    printed = torchrun(example.__file__, *SMALL, "--seed=7", f"--save={tmp_path / 'two'}")
    assert printed.count("epsilon") == 1
    assert_close(torch.load(tmp_path / "two"), torch.load(tmp_path / "one"))


@pytest.mark.parametrize("option", ["--noise=0", "--max-norm=inf", "--batch=99", "--delta=0.1"])
def test_an_option_that_voids_the_guarantee_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        example.main([*SMALL, option])
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]
