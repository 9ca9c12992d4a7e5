import functools

import pytest
import torch
from torch.func import vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from version_marks import LOOPS_OVER_REPEAT_INTERLEAVE


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.T.masked_fill(x.T > 0.5, x[0, 0]),
        lambda x: x.renorm(2, 1, 0.5),
        lambda x: torch.rrelu(x.T),
        lambda x: torch.linalg.tensorsolve(x.view(4, 2, 2), x[0]),
    ],
)
def test_a_result_that_is_contiguous_in_the_loop_can_be_viewed(fn):
    xs = torch.rand(3, 4, 4, dtype=torch.float64)
    assert_close(vmap(lambda x: fn(x).view(-1))(xs), torch.stack([fn(x).view(-1) for x in xs]))


@pytest.mark.parametrize(
    "fn", [torch.argwhere, torch.bincount, torch.repeat_interleave, lambda x: torch._unique(x)[0]]
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_result_whose_length_depends_on_values_can_be_traced(fn):
    xs = torch.tensor([[0, 2, 1], [2, 1, 0]])
    if fn is torch.repeat_interleave and not LOOPS_OVER_REPEAT_INTERLEAVE:
        with pytest.raises(RuntimeError, match="output_size"):  # stock no longer loops over it
            make_fx(lambda xs: vmap(torch.repeat_interleave)(xs))(xs)
        fn = functools.partial(fn, output_size=3)
    graph = make_fx(lambda xs: vmap(fn)(xs))(xs)
    assert graph(xs.flip(0)).equal(torch.stack([fn(x) for x in xs.flip(0)]))
