import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives

INDEX = torch.tensor([0, 0, 1, 0])
BAGS = torch.tensor([0, 2, 2])

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "bag": (
        lambda w, s: F.embedding_bag(INDEX, w, BAGS, mode="sum", per_sample_weights=s),
        (2, 3),
        (4,),
    ),
    "bag mean": (lambda w: F.embedding_bag(INDEX, w, BAGS, padding_idx=1), (2, 3)),
    "bag max": (lambda w: F.embedding_bag(INDEX, w, BAGS, mode="max"), (2, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name])
