import pytest
import torch
from torch.func import vmap

from batchrules.testing import assert_vmap_matches_loop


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


def test_an_in_place_op_does_not_broadcast_its_output():
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        vmap(torch.Tensor.hypot_)(torch.rand(2, 3), torch.rand(2, 1, 3))


def test_an_op_on_matrices_does_not_take_a_batch_of_vectors_for_one():
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        vmap(torch.Tensor.tril_)(torch.rand(3, 3))
