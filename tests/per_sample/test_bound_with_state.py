"""Whatever state a random model keeps, one example moves the sum by `max_norm` and no more, and
leaves no trace in the model. Or else the model is refused.
"""

import copy
import random

import pytest
import torch
from state_models import INNOCENT, LEAKY, WIDTH, Layer, state_of
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import batchrules

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")

MAX_NORM = 1e-3
PURE = [
    lambda self, x: x.tanh(),
    lambda self, x: x.sin() if x[0, 0] > 0 else x / 2,
    lambda self, x: x + x[x[:, 0] > 0].sum(0),
    lambda self, x: x * x[: int(x[0, 1] > 0) + 1].mean(),
    lambda self, x: (x.detach().float().numpy(), x)[1] if x[1, 0] > 0.5 else x,
]
SIZES = 1, 2, 3, 7, 15, 23, 40  # a step from each changes which groups are looped


def random_model(rng, kinds):
    makers = [*kinds, *(lambda step=step: Layer(step) for step in rng.sample(PURE, 2))]
    rng.shuffle(makers)
    return nn.Sequential(*(make() for make in makers)).float()


def clipped_sum(model, autocast, chunk_size, xs):
    """Returns the sum in units of MAX_NORM."""

    def loss(params, x):
        with torch.autocast("cpu", enabled=autocast):
            return functional_call(model, params, x).float().sin().sum()

    step = batchrules.clipped_grad(loss, MAX_NORM, chunk_size)
    grads = step(dict(model.named_parameters()), xs).grads
    return torch.cat([x.double().flatten() for x in grads.values()]) / MAX_NORM


def drawn(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    xs = torch.randn(rng.choice(SIZES) + 1, 3, WIDTH)
    xs[-1] *= rng.choice([1, 30])
    return rng, (rng.random() < 0.5, rng.choice([None, None, 1, len(xs) - 1])), xs


@pytest.mark.parametrize("seed", range(40))
def test_one_more_example_changes_only_its_own_part_of_the_sum(seed):
    rng, options, xs = drawn(seed)
    model = random_model(rng, rng.sample(list(INNOCENT.values()), 2))
    models = [copy.deepcopy(model) for _ in range(3)]
    batches = xs, xs[:-1], xs[-1:]
    more, fewer, alone = map(lambda m, batch: clipped_sum(m, *options, batch), models, batches)
    assert (more - fewer).norm() <= 1.01
    assert (more - fewer - alone).norm() < 0.03
    for other in models[1:]:
        assert_close(state_of(other), state_of(models[0]), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(40, 70))
def test_a_model_that_an_example_changes_is_refused_and_stays_as_it_was(seed):
    rng, options, xs = drawn(seed)
    model = random_model(
        rng, [rng.choice(list(INNOCENT.values())), rng.choice(list(LEAKY.values()))[0]]
    )
    before = state_of(model)
    for batch in (xs, xs[:1]):
        with pytest.raises(RuntimeError, match="clipped_grad: an example changes"):
            clipped_sum(model, *options, batch)
        assert_close(state_of(model), before, rtol=0, atol=0)
