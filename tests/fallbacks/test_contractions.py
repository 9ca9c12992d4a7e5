from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import batchrules
from batchrules.fallbacks import contractions
from batchrules.testing import assert_vmap_matches_loop

rnd = partial(torch.randn, dtype=torch.float64)
chain = partial(torch.einsum, "ij,jk,kl->il")


def flops(f, *args):
    with FlopCounterMode(display=False) as counter:
        f(*args)
    return counter.get_total_flops()


def stock_flops(f, *args):
    with batchrules.disabled():
        return flops(f, *args)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl->il", [(2, 4), (4, 4), (4, 3)]),
        ("ij, jk, kl", [(2, 4), (4, 4), (4, 3)]),
        ("...j,jk,kl->...l", [(1, 2, 4), (4, 4), (4, 3)]),
        ("...j,jk,...k->", [(2, 4), (4, 4), (1, 4)]),
        ("ij,jk,k,->i", [(2, 4), (4, 4), (4,), ()]),
    ],
)
def test_einsum_matches_the_loop(equation, shapes):
    assert_vmap_matches_loop(partial(torch.einsum, equation), *map(rnd, shapes))


@given(st.data())
def test_any_einsum_equals_the_one_with_its_batch_spelled_out(data):
    sizes = dict(zip("abcdeZ", [2, 3, 4, 5, 1, 16], strict=True))
    term = st.text("abcde", max_size=3)
    terms = data.draw(st.lists(term, min_size=3, max_size=5))
    output = "".join(label for label in sorted({*"".join(terms)}) if data.draw(st.booleans()))
    in_dims = (0, *(data.draw(st.sampled_from([0, None])) for _ in terms[1:]))
    full = [t if dim is None else "Z" + t for t, dim in zip(terms, in_dims, strict=True)]
    operands = [rnd([sizes[label] for label in t]) for t in full]
    actual = vmap(partial(torch.einsum, f"{','.join(terms)}->{output}"), in_dims)(*operands)
    assert_close(actual, torch.einsum(f"{','.join(full)}->Z{output}", *operands))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(f, (0, None, None)),
        lambda f: lambda x, *ws: vmap(vmap(f, (0, None, None)), (1, None, None))(x[:, None], *ws),
        lambda f: vmap(grad(lambda *args: f(*args).sin().sum()), (0, None, None)),
        lambda f: grad(lambda *args: vmap(f, (0, None, None))(*args).sin().sum(), 1),
    ],
)
def test_shared_operands_are_contracted_once(transform):
    args = rnd(64, 2, 8), rnd(8, 8), rnd(8, 8)
    assert flops(transform(chain), *args) < 0.6 * stock_flops(transform(chain), *args)


def test_weights_with_a_derivative_for_each_example_are_not_contracted_first():
    args = rnd(64, 2, 8), rnd(8, 8), rnd(8, 8)
    reverse = vmap(grad(lambda *xs: chain(*xs).sum(), (1, 2)), (0, None, None))
    forward = lambda x, a, b: vmap(lambda x, t: jvp(partial(chain, x), (a, b), (t, t)))(x, x.mT @ x)
    for f in reverse, forward:
        assert flops(f, *args) == stock_flops(f, *args)


def test_planning_can_be_turned_off():
    f, args = vmap(chain, (0, None, None)), (rnd(64, 2, 8), rnd(8, 8), rnd(8, 8))
    with torch.backends.opt_einsum.flags(enabled=False):
        assert flops(f, *args) == stock_flops(f, *args)


def test_a_plan_is_made_once():
    f, args = vmap(chain, (0, None, None)), (rnd(61, 2, 8), rnd(8, 8), rnd(8, 8))
    f(*args)
    misses = contractions._replan.cache_info().misses
    f(*args)
    assert contractions._replan.cache_info().misses == misses


def test_a_bad_equation_gets_stocks_error():
    f = lambda *xs: torch.ops.aten.einsum("ij,jk,kl->iz", xs, path=[0, 1, 0, 1])
    with pytest.raises(RuntimeError, match="output subscript z"):
        vmap(f, (0, None, None))(rnd(3, 2, 2), rnd(2, 2), rnd(2, 2))


@pytest.mark.parametrize("lead", [(), (3,), (2, 1), (0,)])
def test_bilinear_matches_the_loop(lead):
    assert_vmap_matches_loop(F.bilinear, rnd(*lead, 2), rnd(*lead, 4), rnd(5, 2, 4), rnd(5))


def test_bilinear_in_blocks(monkeypatch):
    monkeypatch.setattr(contractions, "_BLOCK_ELEMENTS", 16)
    assert_vmap_matches_loop(F.bilinear, rnd(7, 3), rnd(7, 4), rnd(5, 3, 4))


@pytest.mark.usefixtures("no_fallback")
def test_bilinear_keeps_its_dtype_under_autocast():
    x, weight = torch.randn(3, 2, 4), torch.randn(5, 4, 4)
    with torch.autocast("cpu"):
        actual = vmap(F.bilinear, (0, 0, None))(x, x, weight)
    assert_close(actual, F.bilinear(x, x, weight), atol=0.1, rtol=0.03)  # bfloat16 inside


@pytest.mark.parametrize("f", [chain, lambda x, a, b: F.bilinear(x, x, torch.stack([a, b]))])
def test_a_trace_keeps_the_batch_size_symbolic(f):
    weights = rnd(4, 4), rnd(4, 4)
    mapped = lambda x, a, b: vmap(f, (0, None, None))(x, a, b)
    traced = make_fx(mapped, tracing_mode="symbolic")(rnd(7, 2, 4), *weights)
    x = rnd(9, 2, 4)
    assert_close(traced(x, *weights), torch.stack([f(row, *weights) for row in x]))


def test_mixed_dtypes_that_torchs_order_promotes_still_work():
    masks, x, weight = rnd(64, 16) > 0, rnd(16), rnd(16, 8)
    got = vmap(lambda mask: torch.einsum("j,j,jk->k", mask, x, weight))(masks)
    assert_close(got, (masks * x) @ weight)
