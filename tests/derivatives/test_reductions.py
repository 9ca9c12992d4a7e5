import pytest
import torch
from derivative_checks import assert_derivatives, tensor

LABELS = torch.tensor([2, 0, 2])
TURNS = tensor([1, -1, 1]) + 2j
MASK = tensor([[0, -torch.inf, 0], [-torch.inf] * 3])

# Each case is a function, then the shapes or values of its arguments.
CASES = {
    "real product of complex numbers": (
        lambda x: ((x * TURNS + x).prod(dtype=x.dtype), (x * TURNS + x).prod(0, dtype=x.dtype)),
        (3,),
    ),
    "renorm": (lambda x: x.renorm(2, 0, 1.5), tensor([[0, 0], [1, 0.5], [3, 0]])),
    "segments of zeros": (
        lambda x: torch.segment_reduce(x, "prod", lengths=torch.tensor([3, 2])),
        tensor([0, 2, 0, 0, 3]),
    ),
    "safe_softmax": (lambda x: torch._safe_softmax(x + MASK, 1), (2, 3)),
    "segments": (lambda x: torch.segment_reduce(x, "mean", lengths=LABELS + 1), (7, 2)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_forward_mode_and_second_derivatives_equal_finite_differences(name):
    assert_derivatives(*CASES[name])
