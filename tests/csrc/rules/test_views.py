import pytest
import torch
from torch.func import vmap
from torch.fx.experimental.proxy_tensor import make_fx
from version_marks import TRACES_BROADCAST_DIAGONAL
from view_checks import assert_a_trace_serves_other_batch_sizes, rand

from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten
END = 2**63 - 1


# name: a function of a gradient, and that gradient's shape
BACKWARDS = {
    "select": (lambda g: aten.select_backward(g, [2, 3, 4], 1, 2), (2, 4)),
    "select negative": (lambda g: aten.select_backward(g, [2, 3, 4], -1, -2), (2, 3)),
    "select from a vector": (lambda g: aten.select_backward(g, [3], 0, 1), ()),
    "select broadcast": (lambda g: aten.select_backward(g, [3, 3, 3], -3, 0), (3,)),
    "slice": (lambda g: aten.slice_backward(g, [2, 7], 1, 1, 6, 2), (2, 3)),
    "slice negative": (lambda g: aten.slice_backward(g, [5, 2], -2, -2, END, 1), (2, 2)),
    "slice of nothing": (lambda g: aten.slice_backward(g, [4], 0, 3, 1, 1), (0,)),
    "slice broadcast": (lambda g: aten.slice_backward(g, [3, 4], -1, 0, 3, 1), ()),
    "diagonal": (lambda g: aten.diagonal_backward(g, [3, 2, 4], 1, 0, 2), (2, 3)),
    "diagonal negative": (lambda g: aten.diagonal_backward(g, [2, 4, 3], -1, -2, -1), (2, 3)),
    "diagonal broadcast": (lambda g: aten.diagonal_backward(g, [3, 3, 3], 0, 1, -1), ()),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_view_backward_matches_the_loop_in_any_layout(name):
    fn, shape = BACKWARDS[name]
    assert_vmap_matches_loop(fn, rand(*shape))


def test_a_broadcast_gradient_stays_in_its_example():
    result = vmap(lambda g: aten.slice_backward(g, [4], 0, 0, 3, 1))(torch.tensor([1.0, 2.0, 3.0]))
    assert result.tolist() == [[1, 1, 1, 0], [2, 2, 2, 0], [3, 3, 3, 0]]


@pytest.mark.parametrize(("fn", "shape"), BACKWARDS.values())
def test_a_symbolic_trace_serves_other_batch_sizes(fn, shape):
    if fn is BACKWARDS["diagonal broadcast"][0] and not TRACES_BROADCAST_DIAGONAL:
        with pytest.raises(RuntimeError, match="size equal to the diagonal"):
            make_fx(fn, tracing_mode="symbolic")(rand(*shape))
        pytest.skip("stock cannot trace this call for one example either")
    assert_a_trace_serves_other_batch_sizes(fn, shape)


@pytest.mark.parametrize(
    "fn",
    [
        lambda g: aten.select_backward(g, [3, 3], -3, 0),
        lambda g: aten.select_backward(g, [], 0, 0),
        lambda g: aten.slice_backward(g, [3], -2, 0, 3, 1),
        lambda g: aten.diagonal_backward(g, [3, 3], 0, -3, 1),
    ],
)
def test_a_dim_out_of_range_never_means_the_batch(fn):
    with pytest.raises(IndexError):
        vmap(fn)(rand(3, 3))
