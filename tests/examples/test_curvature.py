import re

import curvature as example
import pytest
import torch
from digit_lines import Reader, make_lines
from matplotlib.image import imread
from torch.func import jacrev
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import batchrules


def test_it_prints_an_eigenvalue_and_draws_a_picture(tmp_path, capsys):
    picture = tmp_path / "curvature.png"
    example.main(["--lines=4", "--steps=10", f"--picture={picture}"])
    assert float(re.search(r"eigenvalue: (\S+)", capsys.readouterr().out)[1]) > 0
    assert imread(picture).std() > 0


def test_the_jacobian_and_eigenpair_match_stock_and_its_finite_differences(no_fallback):
    reader, lines = Reader(channels=1).double(), make_lines(3)
    losses = example.losses_of_weights(reader, lines._replace(images=lines.images.double()))
    weights = parameters_to_vector(reader.parameters()).detach()
    loss = lambda weights: losses(weights).mean()
    stock = torch.autograd.functional.jacobian
    with batchrules.disabled():
        jacobian = stock(losses, weights)
        steps = 1e-5 * torch.eye(len(weights), dtype=torch.float64)
        rows = [(stock(loss, weights + h) - stock(loss, weights - h)) / 2e-5 for h in steps]
    values, vectors = torch.linalg.eigh(torch.stack(rows))

    assert_close(jacrev(losses)(weights), jacobian)
    value, vector = example.top_eigenpair(loss, weights)
    assert value == pytest.approx(values[-1].item(), rel=1e-6)
    assert abs(vector @ vectors[:, -1]).item() == pytest.approx(1)
