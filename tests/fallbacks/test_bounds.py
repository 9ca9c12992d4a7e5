import pytest
import torch
import torch.nn.functional as F
from simulated_device import SIMULATED, DeviceAssert, recorded
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close


def total(table, indices):
    return F.embedding(indices, table).sum()


@pytest.mark.parametrize("fn", [total, grad(total), functionalize(total)])
def test_nested_examples_are_named_outermost_first(fn):
    indices = torch.zeros(4, 3, 2, dtype=torch.long)  # position, inner, outer
    indices[3, 2, 1] = 9
    with pytest.raises(IndexError, match=r"input\[3\] of example 1, 2 is 9"):
        vmap(vmap(fn, (None, 1)), (None, 2))(torch.ones(5, 2), indices)


def test_a_shared_argument_is_named_without_an_example():
    with pytest.raises(IndexError, match=r"input\[1\] is 5, but"):
        vmap(total, (0, None))(torch.ones(3, 5, 2), torch.tensor([0, 5]))


def test_a_traced_graph_keeps_the_check_and_a_symbolic_batch():
    def bags(tables, indices):
        return vmap(grad(lambda w, i: F.embedding_bag(i, w).sin().sum()))(tables, indices)

    graph = make_fx(bags, tracing_mode="symbolic")(torch.ones(3, 5, 2), torch.ones(3, 4, 6).long())
    tables, indices = torch.randn(7, 5, 2), torch.randint(5, (7, 4, 6))
    assert_close(graph(tables, indices), bags(tables, indices))
    indices[0, 0, 0] = 5
    with pytest.raises(RuntimeError, match="embedding_bag: input has a bad value"):
        graph(tables, indices)


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (torch.bincount, -1),
        (torch.repeat_interleave, -1),
        (lambda x: torch.histc(x, 3), torch.inf),
    ],
)
def test_what_stock_raises_on_the_host_is_no_assert_on_a_device(fn, bad):
    with pytest.raises(RuntimeError, match="example"):
        vmap(fn)(torch.tensor([[1, 2], [bad, 2]], device=SIMULATED))


def test_what_stock_asserts_on_a_device_waits_for_nothing():
    tables, indices = torch.ones(2, 5, 3, device=SIMULATED), torch.tensor([[1], [4]]).to(SIMULATED)
    with recorded() as work:
        vmap(grad(total))(tables, indices)
    assert work.to_host == []
    with pytest.raises(DeviceAssert):  # and does not read the next example's table
        vmap(total)(tables, indices.flip(0) + 1)
