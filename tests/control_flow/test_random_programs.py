"""Generates programs that mix everything, and compares values and gradients with a loop.

For a long run: python tests/control_flow/test_random_programs.py FIRST_SEED LAST_SEED, with tests/
on PYTHONPATH.
"""

import functools
import random
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from loop_checks import assert_same, looped, unbatchable
from torch.func import grad, jvp
from torch.utils._pytree import tree_leaves

import batchrules

# Each of {a}, {b} and {c} is a (4, 3) tensor. `w` is one too, and the examples share it.
# `i` is a label, `n` a length, and `m` a mask of shape (4,).
EXPRESSIONS = [
    "{a}.sin() + {b}",
    "{a} * w",
    "w * 2",
    "{a}.T.contiguous().T / 2",
    "torch.zeros(4, 3, dtype=w.dtype)",
    "torch.ones(3, 4, dtype=w.dtype).T",
    "torch.tensor([[0.5] * 3] * 4, dtype=w.dtype)",
    "{a} + {b}[i]",
    "{a} + {b}[..., i, None]",
    "{a} * w[n, i]",
    "{a} + {b}[:n].sum(0)",
    "{a} * n.item()",
    "{a} / (1 + sum(m.tolist()))",
    "{a} + {b}[m].sum(0)",
    "{a} + ({b}[m] * {c}[m]).tanh().sum()",
    "{a} + ({b}[m].cos() / (n + 1) * {c}[0]).sum(1).sum()",
    "{a} + {b}[{b} > 0.3].log().sum()",
    "{a} + {b}[m | (torch.arange(4) == i)].mean(0)",
    "{a} + {b}[m].cumsum(0).sum()",
    "{a} + F.linear({b}[m], w).sigmoid().sum(0)[:3]",
    "{a} + F.mse_loss({b}[m], {c}[m], reduction='sum').cos()",
    "{a} + F.cross_entropy({b}[m], (torch.arange(4) % (i + 1))[m], reduction='sum')",
    "{a} + w.masked_select(m[:, None]).square().sum()",
    "{a} + F.one_hot(i, 3)",
    "{a} + {b}[m.nonzero()].sum()",
    "Halves.apply({a})",
    "torch.vmap(torch.cos)({a})",
    "vmap(lambda row: row.sin() if row[0] > 0.1 else row * 2)({a})",
    "vmap(lambda row, k: row * row[k % 3])({a}, torch.arange(4) + i)",
    "grad(lambda t: t[i].sin().sum() + t[m].cos().sum())({a})",
]
EDITS = [
    "{a}[i] = {b}[0] * 2",
    "{a}[:, i] = {b}.sum(1)",
    "{a}[n, i] = 0.25",
    "{a}[i] += {b}.sum(0)",
    "{a}[i][i] -= 1",
    "{a}[:n] = {b}[:n] + 1",
    "{a}[m] = 0.5",
    "{a}[m] = {b}[m] * 2",
    "{a}[m] += 1",
    "{a}[1:].add_({b}.sum(0))",
    "{a}.T[0] = {b}.sum(1)",
    "{a}.mul_(0.5)",
    "{a} = {b}",
    "{a} = {b}.view_as({b})",
    "view = {a}[i]",
    "view = {a}[0]",
    "view += 1",
    "{a} = {a} + view",
    "picked = {a}[m]",
    "{a} = {a} + picked.sum()",
]
CONDITIONS = ["{a}.sum() > 0.123", "i == 1", "n > 1", "m.any()", "m[i]", "len({a}[m]) % 2"]
BLOCKS = [
    "if {condition}:\n{first}\nelse:\n{second}",
    "if {condition}:\n{first}\n    return a.sin(), b + c",
    "for _ in range(n):\n{first}",
    "try:\n    if {condition}:\n        raise ValueError\n{first}\nexcept Exception:\n{second}",
    "try:\n{first}\nexcept BaseException as error:\n    raise KeyError from error",
    "if {condition}:\n    unbatchable(i)\n{first}",
]


class Halves(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda *_: None)
    backward = jvp = staticmethod(lambda ctx, g: g / 2)


def statements(rng, count, depth):
    lines = []
    for _ in range(count):
        names = {name: rng.choice("abc") for name in "abc"}
        kind = rng.random()
        if kind < 0.2 and depth < 2:
            first, second = (statements(rng, rng.randint(1, 2), depth + 1) for _ in range(2))
            condition = rng.choice(CONDITIONS).format(**names)
            lines.append(rng.choice(BLOCKS).format(condition=condition, first=first, second=second))
        elif kind < 0.55:
            lines.append(rng.choice(EDITS).format(**names))
        else:
            lines.append(f"{rng.choice('abc')} = {rng.choice(EXPRESSIONS).format(**names)}")
    return textwrap.indent("\n".join(lines), "    ")


def program(rng):
    return (
        "def f(x, w, i, n, m):\n"
        f"    a, b, c = {rng.choice(['x', 'x * 1'])}, x + w, w * 1\n"
        "    view, picked = w[0] * 1, w[:1]\n"
        f"{statements(rng, rng.randint(2, 7), 0)}\n"
        "    return a + view, b * c"
    )


def total(results):
    return sum(each.sin().sum() for each in tree_leaves(results))


def values(vmap, f, x, w, *rest):
    x = x.clone()
    return vmap(f)(x, w, *rest), x


def backward(vmap, f, x, w, *rest):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    return torch.autograd.grad(total(values(vmap, f, x, w, *rest)), (x, w), materialize_grads=True)


def grad_inside(vmap, f, *args):
    return vmap(grad(lambda x, *rest: total(f(x * 1, *rest)), (0, 1)))(*args)


def grad_outside(vmap, f, *args):
    return grad(lambda *args: total(values(vmap, f, *args)[0]), (0, 1))(*args)


def jvp_outside(vmap, f, x, w, *rest):
    return jvp(lambda x, w: values(vmap, f, x, w, *rest)[0], (x, w), (x.cos(), w.cos()))


def compare(seed):
    """Returns how many of the comparisons there were, and how many needed no loop."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    source, size, dim = program(rng), rng.choice([1, 3, 8, 16]), rng.choice([0, 0, 1, 2])
    kinds = torch.randint(rng.choice([1, 2, 3, size]), (size,))  # Examples of a kind mostly agree.
    like = lambda each: each[kinds % size]
    x = like(torch.randn(size, 4, 3)) + torch.randn(size, 4, 3, dtype=torch.double) / 100
    args = (
        x.movedim(0, dim).contiguous(),
        torch.randn(4, 3, dtype=torch.double),
        like(torch.randint(3, (size,))),
        like(torch.randint(4, (size,))),
        like(torch.rand(size, 4) < 0.5),
    )
    dims, chunk_size = (dim, None, 0, 0, 0), rng.choice([None, None, 5])

    def run(mode, vmap, **options):
        scope = {**globals(), "F": F, "unbatchable": unbatchable, "vmap": vmap}
        exec(source, scope)
        return functools.partial(mode, lambda f: vmap(f, dims, **options), scope["f"], *args)

    compared = batched = 0
    for mode in (values, rng.choice([backward, backward, grad_inside, grad_outside, jvp_outside])):
        try:
            expected = run(mode, looped)()
        except (RuntimeError, KeyError):  # It may edit a tensor that the backward pass needs.
            continue
        ours = run(mode, batchrules.vmap, chunk_size=chunk_size)
        try:
            with batchrules.audit() as report:
                assert_same(ours(), expected)
                assert_same(ours(), expected)  # This call has the first one's hints.
        except Exception as error:
            error.add_note(f"seed {seed}, {mode.__name__}:\n{source}")
            raise
        compared, batched = compared + 1, batched + (not report.loops)
    return compared, batched


@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_random_programs_give_the_loops_values_and_gradients():
    compared, batched = map(sum, zip(*map(compare, range(30)), strict=True))
    assert compared >= 50 and batched >= compared / 2


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        compare(seed)
