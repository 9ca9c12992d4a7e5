import itertools

import pytest
import torch
from torch.func import vmap

from batchrules import fallbacks
from batchrules.fallbacks._generic import result_type
from batchrules.testing import assert_vmap_matches_loop

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int64,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def test_result_type_is_that_of_one_example():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (2,))]
    for a, b in itertools.product(tensors, repeat=2):
        batches = [fallbacks.Batched(each.unsqueeze(0), 0, 1) for each in (a, b)]
        assert result_type(batches) == torch.result_type(a, b), (a, b)


@pytest.mark.parametrize("shapes", [((), (3,)), ((3,), ()), ((), ()), ((2, 1), (3,))])
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float64, torch.float32), (torch.float32, torch.float64), (torch.float64, torch.int64)],
)
def test_pointwise_promotes_as_one_example_does(shapes, dtypes):
    x, n = ((1 + 3 * torch.rand(s)).to(d) for s, d in zip(shapes, dtypes, strict=True))
    assert_vmap_matches_loop(torch.special.hermite_polynomial_h, x, n)


def test_an_in_place_comparison_of_scalars_uses_the_wider_dtype():
    xs, nearly_one = torch.ones(2), torch.tensor(1 + 1e-12, dtype=torch.float64)
    assert vmap(lambda x: x.clone().lt_(nearly_one))(xs).tolist() == [1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda shared, x: shared.hypot_(x),
        lambda shared, x: shared.scatter_(0, torch.tensor([0]), x),
        lambda shared, x: shared.put_(torch.arange(3), x),
        lambda shared, x: shared.index_copy_(0, torch.arange(3), x),
        lambda shared, x: shared.addmv_(torch.eye(3), x, beta=2),
    ],
)
def test_writing_a_batch_into_a_shared_tensor_raises_and_changes_nothing(write):
    shared = torch.ones(3)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        vmap(write, (None, 0))(shared, torch.rand(1, 3))
    assert shared.equal(torch.ones(3))


def test_an_in_place_op_does_not_broadcast_its_output():
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        vmap(torch.Tensor.hypot_)(torch.rand(2, 3), torch.rand(2, 1, 3))


def test_an_op_on_matrices_does_not_take_a_batch_of_vectors_for_one():
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        vmap(torch.Tensor.tril_)(torch.rand(3, 3))
