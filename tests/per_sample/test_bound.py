"""One more example moves the clipped sum of a random model by at most `max_norm`.

Most records of a batch are equal. Whatever the added one changes in their gradients then adds up,
even if it is only a rounding.
"""

import copy
import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import batchrules
from batchrules._control_flow import budget
from batchrules._per_sample import costs

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")

STEPS, WIDTH, TOKENS = 8, 16, 16
MAX_NORM = 1e-3  # every example is clipped


class Layer(nn.Module):
    """Computes `fn(x, *modules)`."""

    def __init__(self, fn, *modules):
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(modules)

    def forward(self, x):
        return self.fn(x, *self.parts)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def attend(x, project):
    """The first query sees no key."""
    heads = project(x).view(1, -1, 2, WIDTH // 2).transpose(1, 2)
    mask = torch.zeros(len(x), len(x), dtype=heads.dtype)
    mask[0] = torch.finfo(heads.dtype).min
    return F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).view_as(x)


def unroll(x, cell):
    states = [torch.zeros_like(x[0])]
    for step in x[:3]:
        states.append(cell(step, states[-1]))
    return states[-1]


def pool(x, bags):
    return bags((x[None, :, 0] > 0).long() + torch.arange(len(x)) % 3)


# Each makes a module from (steps, WIDTH) to something that can be added to that.
LAYERS = [
    linear,
    lambda: Layer(lambda x, f: f(x.mean(0)), linear()),
    lambda: Layer(lambda x, f: f(f(f(x).tanh()).tanh()), linear()),
    lambda: Layer(lambda x, f, g: f(x) if x.sum() > 0 else g(x).sin(), linear(), linear()),
    lambda: Layer(lambda x, f: f(x[x[:, 0] > -1]).sum(0), linear()),
    lambda: nn.Sequential(linear(), nn.LayerNorm(WIDTH), nn.GELU()),
    lambda: Layer(lambda x, f: f(x.T).T, nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    lambda: Layer(lambda x, f: f(x.T).T, nn.Conv1d(WIDTH, WIDTH, 9, padding=4, groups=WIDTH)),
    lambda: Layer(attend, linear()),
    lambda: Layer(lambda x, f: f(x)[0], nn.LSTM(WIDTH, WIDTH)),
    lambda: Layer(lambda x, f: f(x)[0], nn.GRU(WIDTH, WIDTH)),
    lambda: Layer(unroll, nn.GRUCell(WIDTH, WIDTH)),
    lambda: Layer(pool, nn.EmbeddingBag(4, WIDTH, scale_grad_by_freq=True)),
]


def ctc(scores, ids):
    """The last class is masked, for which torch's own gradient is NaN."""
    mask = torch.tensor([0] * (TOKENS - 1) + [-math.inf])
    return F.ctc_loss((scores + mask).log_softmax(-1), ids[:2] % 4 + 1, [len(ids)], [2])


LOSSES = [ctc, lambda scores, ids: F.cross_entropy(scores, ids.flip(0))]


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.table, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        if rng.random() < 0.5:
            self.head.weight = self.table.weight
        self.layers = nn.ModuleList(make() for make in rng.sample(LAYERS, 3))
        self.loss = rng.choice(LOSSES)

    def forward(self, ids, length):
        ids = ids[:length]
        x = self.table(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.loss(self.head(x / 4).float(), ids)


class Step(NamedTuple):
    """Describes the change from a batch of `size` examples to a batch of one more."""

    size: int
    short: range = range(0)  # the rows that have another length
    chunk_size: int | None = None
    # A constant and its value for each batch, where a real batch would have to be large.
    switch: tuple[object, str, float, float] | None = None


STEPS_OVER = {
    "a batch of one": Step(1),
    "a small batch": Step(15),
    "the largest tiny group": Step(40, short=range(37, 41)),
    "the size of tiny groups": Step(23, short=range(3)),
    "a new chunk": Step(128, chunk_size=64),
    "the size of tiny groups in a chunk": Step(103, short=range(80, 83), chunk_size=80),
    # These sizes take the layers past FEWEST_FACTORED and the rules' `min_elements`.
    **{f"{size} examples": Step(size - 1) for size in (171, 256, 512, 1024)},
    "room to form gradients": Step(600, switch=(costs, "ROOM", math.inf, -math.inf)),
    "memory for autograd": Step(300, switch=(costs, "GROUP_BYTES", 1 << 30, 1 << 16)),
    "memory for measuring": Step(600, switch=(costs, "FORMED_BYTES", 1 << 30, 1 << 18)),
    "the budget": Step(100, switch=(budget.Budget, "is_spent", False, True)),
}

# Each gives the dtype of the parameters, and that of autocast.
PRECISIONS = {
    "float32": (torch.float32, None),
    "autocast": (torch.float32, torch.bfloat16),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
}


def clipped_sum(model, autocast, chunk_size, *batch):
    """Returns the flat sum, in units of MAX_NORM."""
    model = copy.deepcopy(model)

    def loss(params, *example):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return functional_call(model, params, example)

    step = batchrules.clipped_grad(loss, MAX_NORM, chunk_size)
    result = step(dict(model.named_parameters()), *batch)
    return torch.cat([x.double().flatten() for x in result.grads.values()]) / MAX_NORM


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", STEPS_OVER)
def test_one_more_example_adds_only_its_own_clipped_gradient(name, precision, seed, monkeypatch):
    rng, step = random.Random(f"{name} {precision} {seed}"), STEPS_OVER[name]
    torch.manual_seed(rng.getrandbits(32))
    dtype, autocast = PRECISIONS[precision]
    model = Model(rng).to(dtype)
    ids = torch.randint(TOKENS, (STEPS,)).repeat(step.size + 1, 1)
    ids[: step.size // 8, -1] = torch.randint(TOKENS, (step.size // 8,))
    lengths = torch.tensor([STEPS - 2 * (row in step.short) for row in range(len(ids))])
    monkeypatch.setattr(costs, "FORMING_COST", 0 if name.startswith("room") else costs.FORMING_COST)

    sums = []
    for side, size in enumerate((step.size, step.size + 1)):
        if step.switch:
            owner, constant, *values = step.switch
            monkeypatch.setattr(owner, constant, values[side])
        sums.append(clipped_sum(model, autocast, step.chunk_size, ids[:size], lengths[:size]))
    change, alone = sums[1] - sums[0], clipped_sum(model, autocast, None, ids[-1:], lengths[-1:])
    assert change.norm().item() == pytest.approx(1, abs=0.01)
    assert (change - alone).norm().item() < 0.03  # what it has changed in the other examples


def test_examples_that_could_be_batched_get_its_rounding_though_no_two_agree():
    def loss(w, x, length):
        return F.mse_loss(torch.baddbmm(w[0], x[None, :length], w[None]), x[None, :length].flip(1))

    w, xs = torch.randn(WIDTH, WIDTH).bfloat16(), torch.randn(8, 12, WIDTH).bfloat16()
    lengths, step = torch.arange(4, 12), batchrules.clipped_grad(loss, math.inf)
    alone = [step(w, xs[[row]], lengths[[row]]).grads for row in range(len(xs))]
    torch.testing.assert_close(step(w, xs, lengths).grads, sum(alone))
