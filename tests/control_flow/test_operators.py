import pytest
import torch
from loop_checks import SIGNS, check, looped, signed
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.func import functionalize, grad, jvp, linearize, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from version_marks import needs_hop_compile_step

import batchrules

pytestmark = needs_hop_compile_step


def summed(w, xs):
    return scan(lambda total, x: (total * w + x, {"y": total.sin() * x}), torch.ones_like(w), xs)


def summed_in_python(w, xs):
    total, ys = torch.ones_like(w), []
    for x in xs:
        ys.append(total.sin() * x)
        total = total * w + x
    return total, {"y": torch.stack(ys)}


def powered(w, xs, steps=2):
    step = lambda i, state: (i + 1, {"x": state["x"] * xs + w})
    return torch.while_loop(lambda i, _: i < steps, step, (torch.tensor(0), {"x": xs}))[1]["x"]


# Each takes w, of shape (3,), and xs, of shape (3, 3). Equal sizes let a mix-up broadcast.
PROGRAMS = {
    "scan": (lambda w, xs: summed(w, xs)[1]["y"], lambda w, xs: summed_in_python(w, xs)[1]["y"]),
    "carry": (lambda w, xs: summed(w, xs)[0], lambda w, xs: summed_in_python(w, xs)[0]),
    "while": (powered, lambda w, xs: (xs * xs + w) * xs + w),
    "no steps": (lambda w, xs: powered(w, xs, 0) * w, lambda w, xs: xs * w),
    "map": (lambda w, xs: map_rows(lambda x, w: x.sin() * w, xs, w), lambda w, xs: xs.sin() * w),
    "associative": (
        lambda w, xs: associative_scan(torch.mul, xs + w, 0, combine_mode="generic"),
        lambda w, xs: (xs + w).cumprod(0),
    ),
}
TRANSFORMS = {
    "shared w": lambda f, ws, xs: vmap(f, (None, 0))(ws[0], xs),
    "shared xs": lambda f, ws, xs: vmap(f, (0, None))(ws, xs[0]),
    "two vmaps": lambda f, ws, xs: vmap(vmap(f, (None, 1)), (0, None))(ws, xs),
    "grad": lambda f, ws, xs: vmap(grad(lambda w, x: f(w, x).sum()), (None, 0))(ws[0], xs),
    "jvp": lambda f, ws, xs: jvp(vmap(f), (ws, xs), (ws, xs)),
    "functionalize": lambda f, ws, xs: vmap(functionalize(f))(ws, xs),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_operator_equals_its_python(name, transform):
    args = torch.randn(3, 3, dtype=torch.double), torch.randn(3, 3, 3, dtype=torch.double)
    assert_close(*(TRANSFORMS[transform](f, *args) for f in PROGRAMS[name]))


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("name", ["scan", "map"])
def test_linearize_sees_through_a_loop_operator(name):
    ours, python = PROGRAMS[name]
    args = torch.randn(3), torch.randn(3, 3)
    assert_close(linearize(ours, *args)[1](*args), jvp(python, args, args)[1])


def test_a_while_loop_splits_the_batch_by_its_steps():
    f = lambda x, n: torch.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x * 2), (n * 0, x))[
        1
    ]
    xs, steps = signed(3), SIGNS.long() + 2
    with batchrules.audit(strict=True):
        assert_close(batchrules.vmap(f)(xs, steps), xs * 2 ** steps[:, None])
    with pytest.raises(RuntimeError, match="the examples disagree"):
        vmap(f)(xs, steps)


def test_a_shared_predicate_runs_one_side():
    f = lambda x: torch.cond(torch.tensor([True]), lambda x: x[:2] * 2, lambda x: 1 / 0, (x,))
    xs = signed(3)
    assert_close(vmap(f)(xs), xs[:, :2] * 2)


def test_cond_stays_batched_under_our_vmap_on_an_empty_batch():
    f = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    check(f, signed(3), calls=1)
    assert batchrules.vmap(f)(torch.ones(0, 3)).shape == (0, 3)


def test_compile_keeps_the_operators_that_torch_can_batch():
    def f(x, flag):
        total, _ = scan(lambda total, row: (total + row, row * 2), x[0] * 2, x)
        return torch.cond(flag, torch.sin, torch.cos, (total,))

    graphs, xs, flag = [], torch.randn(4, 3, 2), torch.tensor(False)
    backend = lambda graph, args: graphs.append(make_fx(graph)(*args)) or graphs[0]
    compiled = torch.compile(vmap(f, (0, None)), backend=backend, fullgraph=True)
    assert_close(compiled(xs, flag), (xs[:, 0] * 2 + xs.sum(1)).cos())
    assert "higher_order.scan" in graphs[0].code and "higher_order.cond" in graphs[0].code


def test_outside_transforms_cond_is_still_traced_as_one_op():
    f = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    assert "higher_order.cond" in make_fx(f)(torch.ones(2)).code
    assert_close(looped(f)(xs := signed(2)), vmap(f)(xs))


def test_a_looped_example_runs_a_side_as_python_too():
    def loss(w, x):
        doubled = lambda: (w * x).sum() * (2 if x[1] > 0 else 1)
        return torch.cond(x[0] > 0, doubled, lambda: (w * x).sum(), ())

    xs = torch.tensor([[1.0, 1], [1, -1], [-1, 1]])
    for count in 1, 3:
        grads = batchrules.per_sample_grad(loss)(torch.ones(2), xs[:count])
        assert grads.tolist() == [[2, 2], [1, -1], [-1, 1]][:count]
