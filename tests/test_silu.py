import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from batchrules.testing import assert_vmap_matches_loop

X = torch.tensor([-800.0, -30, -1.3, 0, 0.4, 30, 800], dtype=torch.float64)


def test_matches_the_loop():
    assert_vmap_matches_loop(F.silu, torch.randn(2, 3, dtype=torch.float64))


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("modes", ["r", "rr", "rf", "fr", "rrr", "rfr", "rff"])
@pytest.mark.parametrize("outer", [torch.sin, torch.neg])
def test_derivatives_of_every_order_follow_the_definition(modes, outer):
    def derived(f):
        for mode in modes:
            f = jacrev(f) if mode == "r" else jacfwd(f)
        return vmap(f)(X)

    expected = derived(lambda x: outer(x * x.sigmoid()))
    assert_close(derived(lambda x: outer(F.silu(x))), expected)


def test_plain_autograd_differentiates_a_gradient():
    f = vmap(grad(lambda x: F.silu(x).sin()))
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(f, x, check_batched_grad=True, check_forward_ad=True)


def test_grad_runs_the_fused_backward():
    with torch.autograd.profiler.profile() as profile:
        vmap(grad(F.silu))(X)
    ops = {event.name for event in profile.function_events}
    assert "aten::silu_backward" in ops
    assert "aten::sigmoid" not in ops


def test_a_traced_graph_holds_only_torchs_ops():
    assert "batchrules" not in make_fx(lambda x: vmap(grad(F.silu))(x))(X).code


def test_eager_silu_is_stock():
    assert F.silu(X.clone().requires_grad_()).grad_fn.name() == "SiluBackward0"


@pytest.mark.parametrize(("name", "arguments"), [("silu", 1), ("silu_backward", 2)])
def test_our_ops_pass_opcheck(name, arguments):
    args = [torch.randn(2, 3, requires_grad=True) for _ in range(arguments)]
    torch.library.opcheck(getattr(torch.ops.batchrules, name).default, tuple(args))
