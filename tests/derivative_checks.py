"""The reference for forward mode and higher derivatives: differences of stock's plain gradient."""

import torch
from torch.func import jacfwd, jacrev, jvp
from torch.testing import assert_close

import batchrules
from batchrules.testing._derivatives import DERIVATIVES, differences
from batchrules.testing._example import Example


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_derivatives(fn, *args, third=False):
    """Checks all the arguments at once, with grad mode on and off. The values must be stock's too.

    A tuple among `args` stands for a random tensor of that shape.
    """
    args = tuple(rand(*arg) if isinstance(arg, tuple) else arg for arg in args)
    with batchrules.disabled():
        value = fn(*args)
        expected = differences(Example(fn, args), args, list(range(len(args))))
    assert expected is not None and expected.hessian is not None, "fn is not smooth here"
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results = {name: expected.check(name)[:2] for name in DERIVATIVES}
        failures = {name: result for name, result in results.items() if result[0] != "ok"}
        assert not failures, f"under {mode.__name__}: {failures}"
    inner = lambda *args: jvp(fn, args, args)[0]
    assert_close(jvp(inner, args, args)[0], value)
    if third:
        plane, origin = expected.plane, torch.zeros(2, dtype=torch.float64)
        second = jacrev(jacrev(plane))
        slopes = torch.stack(
            [(second(h) - second(-h)) / 2e-5 for h in 1e-5 * torch.eye(2).double()]
        )
        for jac in (jacfwd, jacrev):
            assert_close(jac(jac(jac(plane)))(origin), slopes, rtol=1e-4, atol=1e-4)


def assert_tangent_of_constant(fn, x, constant):
    """Checks the tangents, of the result and its gradient, from an argument with no gradient."""
    loss, v = lambda x, c: fn(x, c).sin().sum(), torch.randn_like(constant)
    for f in (fn, torch.func.grad(loss), lambda x, c: torch.vmap(fn, (0, None))(x[None], c)):
        with batchrules.disabled():
            expected = (f(x, constant + 1e-6 * v) - f(x, constant - 1e-6 * v)) / 2e-6
        assert_close(jvp(lambda c, f=f: f(x, c), (constant,), (v,))[1], expected)
        assert_close(jvp(f, (x, constant), (0 * x, v))[1], expected)
