import pytest
import torch
from torch.func import vmap

from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten
T = torch.tensor


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.1


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: x.cumsum_(-1), [(2, 3)]),
        (lambda x: x.round().count_nonzero(), [(2, 3)]),
        (lambda x: x.round().count_nonzero(), [()]),
        (lambda x: x.round().count_nonzero(-1), [(2, 3)]),
        (lambda x: x.cumprod_(0), [()]),
        (torch.nn.functional.glu, [(2, 4)]),
        (torch.hash_tensor, [(2, 3)]),
        (lambda x: torch.hash_tensor(x, -1, keepdim=True), [()]),
        (lambda x: aten.norm(x, 3, dtype=torch.float64), [(2, 3)]),
        (lambda x: aten.linalg__powsum(x, 3, [0], True), [(2, 3)]),
        (lambda x: x.renorm(2, -1, 0.9), [(2, 2, 3)]),
        (lambda x: x.renorm_(1, 0, 1.5), [(2, 3)]),
        (lambda x: x.quantile(0.3, -1), [(2, 5)]),
        (lambda x, q: x.nanquantile(q / 2), [(5,), (2,)]),
        (lambda x, w: torch.cov(x, aweights=w), [(2, 5), (5,)]),
    ],
)
def test_a_reduction_matches_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "prod"])
@pytest.mark.parametrize("bounds", [{"lengths": T([1, 3, 2])}, {"offsets": T([0, 2, 5, 6])}])
def test_segment_reduce_matches_the_loop(reduce, bounds):
    fn = lambda x, bounds: torch.segment_reduce(x, reduce, initial=0.5, **bounds)
    assert_vmap_matches_loop(fn, rand(6, 2), bounds)


@pytest.mark.parametrize("name", ["lengths", "offsets"])
def test_a_segment_never_runs_into_the_next_example(name):
    fn = lambda x, bounds: torch.segment_reduce(x, "sum", unsafe=True, **{name: bounds})
    with pytest.raises((RuntimeError, IndexError), match=name):
        vmap(fn)(rand(2, 3), T([[0, 4], [0, 2]]))


@pytest.mark.parametrize("reduce", [torch.scatter_reduce, torch.index_reduce])
@pytest.mark.parametrize("zeros", [[], [0]])
def test_a_product_by_index_has_per_sample_gradients(reduce, zeros):
    fn = lambda x, index, source: reduce(x, 0, index, source, "prod")
    source = rand(4).index_fill(0, T(zeros, dtype=torch.long), 0)
    assert_vmap_matches_loop(fn, rand(2), T([0, 1, 0, 0]), source)


def test_an_assertion_covers_every_example():
    def positive(x):
        torch._assert_async(x > 0, "not positive")
        return x

    assert vmap(vmap(positive))(torch.ones(2, 2)).equal(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="not positive"):
        vmap(vmap(positive))(T([[1, 1], [1, 0]]))
