import pytest
import torch
from torch.func import functionalize, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

SCALE = torch.tensor([[1.0, 2], [3, 4]])
EDITS = {
    "transposed": lambda y: y.t().mul_(SCALE),
    "column": lambda y: y[:, 1].mul_(SCALE[1]),
    "diagonal": lambda y: y.diagonal().sin_(),
    "base of a view": lambda y: (y.t(), y.mul_(SCALE))[0],
}
TRANSFORMS = {
    "grad": grad,
    "second": lambda f: jacrev(grad(f)),
    "vmap": lambda f: lambda x: vmap(grad(f))(torch.stack([x, 2 * x])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("edit", EDITS)
def test_removing_views_keeps_the_gradient_of_an_edit(edit, transform):
    def f(x):
        edited = EDITS[edit](y := x.clone())
        return (edited * SCALE).sum() + y.square().sum()

    derivative, x = TRANSFORMS[transform](f), torch.randn(2, 2)
    functional = functionalize(derivative, remove="mutations_and_views")
    assert_close(functional(x), derivative(x))
    assert_close(make_fx(functional)(-x)(x), derivative(x))


@pytest.mark.parametrize("before", [False, True])
def test_view_replay_is_put_back_after_an_error(before):
    with torch.autograd._force_original_view_tracking(before):
        with pytest.raises(ZeroDivisionError):
            functionalize(lambda x: 1 / 0, remove="mutations_and_views")(SCALE)
        assert torch._C._is_view_replay_enabled() == before


# Some of these copy in ordinary code, and some return a view.
RESHAPES = {
    "contiguous": lambda y: y.t().contiguous(),
    "reshape": lambda y: y.T.reshape(-1),
    "flatten": lambda y: torch.flatten(y.mT),
    "column": lambda y: y[:, 0].contiguous(),
    "expanded": lambda y: y[0].expand(2, 2).ravel(),
    "edited first": lambda y: y.t().mul_(2).contiguous(),
    "row": lambda y: y[1].contiguous(),
    "there and back": lambda y: y.t().t().reshape(-1),
    "flat column": lambda y: y[:, 1].reshape(-1),
    "copied twice": lambda y: y.t().contiguous().reshape(-1),
    "transposed in place": lambda y: y.transpose_(0, 1).contiguous(),
    "in place, then flat": lambda y: y.unsqueeze_(0).transpose_(1, 2).reshape(-1),
    "in place and back": lambda y: y.transpose_(0, 1).transpose_(0, 1).reshape(-1),
}


@pytest.mark.parametrize("reshape", RESHAPES)
@pytest.mark.parametrize("make", [torch.clone, lambda x: x.t() * 2], ids=["plain", "transposed"])
def test_removing_views_keeps_copies_apart_and_views_together(make, reshape):
    def f(x):
        (z := RESHAPES[reshape](y := make(x))).add_(1)
        return y, z

    removed = lambda f: functionalize(f, remove="mutations_and_views")
    x, xs = torch.randn(2, 2), torch.randn(3, 2, 2)
    assert_close(removed(f)(x), f(x))
    assert_close(make_fx(removed(f))(-x)(x), f(x))
    assert_close(removed(vmap(f))(xs), vmap(f)(xs))
    assert_close(vmap(removed(f))(xs), vmap(f)(xs))
    loss = lambda x: sum(each.square().sum() for each in f(x))
    assert_close(removed(grad(loss))(x), grad(loss)(x))
