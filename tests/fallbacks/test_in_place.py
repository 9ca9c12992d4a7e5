import pytest
import torch
from torch.func import vmap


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
