"""Small modules that keep state, each in another way."""

import argparse
import dataclasses
import types

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import parametrizations, prune

WIDTH = 4


class Layer(nn.Linear):
    """Maps (..., WIDTH) to the same. `step(self, x)` runs first, and returns the layer's input."""

    def __init__(self, step, **attributes):
        super().__init__(WIDTH, WIDTH, dtype=torch.double)
        self.step = step
        self.register_buffer("total", torch.rand(WIDTH, dtype=torch.double))
        vars(self).update(attributes)

    def forward(self, x):
        return super().forward(self.step(self, x))


def counts_in_place(self, x):
    self.total.add_(1)
    return x + self.total


def counts_in_a_view(self, x):
    self.total[1:] += 1
    return x + self.total


def counts_after_use(self, x):
    x = x + self.total
    self.total += 1
    return x


def counts_through_data(self, x):
    self.total.data = self.total + 1
    self.total.mul_(0.5)
    return x * self.total


def counts_by_rebinding(self, x):
    self.total = self.total + 1
    return x + self.total


def counts_in_python(self, x):
    self.count += 1
    return x * self.count


def counts_in_an_object(self, x):
    self.meter.count += 1
    return x * self.meter.count


def counts_in_a_list(self, x):
    self.log.append(len(self.log))
    return x * len(self.log)


def counts_in_an_array(self, x):
    self.array += 1
    return x * self.array.sum()


def grows(self, x):
    self.total.resize_(len(self.total) + 1).fill_(len(self.total))
    return x * self.total.sum()


def clamps_its_weight(self, x):
    with torch.no_grad():
        self.weight.mul_(0.9).clamp_(-0.2, 0.2)
    return x


def clamps_through_data(self, x):
    self.weight.data.mul_(0.9)
    return x


def assigns_its_weight(self, x):
    self.weight.data = self.weight.data * 0.9
    return x


def caches_a_table(self, x):
    if self.table is None:
        self.table = torch.arange(WIDTH).type_as(x).cos()
    return x * self.table


def caches_in_a_dict(self, x):
    if len(x) not in self.tables:
        self.tables[len(x)] = (x.new_ones(WIDTH).cumsum(0), "ones")
    return x * self.tables[len(x)][0]


def registers_a_buffer(self, x):
    if not hasattr(self, "table"):
        self.register_buffer("table", torch.linspace(1, 2, WIDTH), persistent=False)
    return x * self.table


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def counts_in_slots(self, x):
    self.box.inner.count += 1
    return x * self.box.inner.count


def counts_in_a_namespace(self, x):
    self.args.count += 1
    return x * self.args.count


def counts_beside_a_penalty(self, x):
    self.count, self.penalty = self.count + 1, self.weight.square().sum()
    return x * self.count * self.penalty


def caches_a_prior(self, x):
    if self.prior is None:
        self.prior = torch.distributions.Normal(torch.zeros(WIDTH), 2.0, validate_args=False)
    return self.prior.log_prob(x)


def keeps_the_full_weight(self, x):
    """As binary networks do."""
    if not hasattr(self.weight, "full"):
        self.weight.full = self.weight.data.clone()
    self.weight.data = self.weight.full.sign()
    return x


def spectral_norm(wrap):
    layer = wrap(nn.Linear(WIDTH, WIDTH, dtype=torch.double))
    with torch.no_grad():
        for param in layer.parameters():
            param.add_(torch.randn_like(param))
    return layer


# Their edits read no example.
INNOCENT = {
    **{
        step.__name__: lambda step=step: Layer(step)
        for step in (
            counts_in_place,
            counts_in_a_view,
            counts_after_use,
            counts_through_data,
            counts_by_rebinding,
            grows,
            clamps_its_weight,
            clamps_through_data,
            assigns_its_weight,
            registers_a_buffer,
        )
    },
    "counts_in_python": lambda: Layer(counts_in_python, count=0),
    "counts_in_an_object": lambda: Layer(counts_in_an_object, meter=types.SimpleNamespace(count=0)),
    "counts_in_slots": lambda: Layer(counts_in_slots, box=types.SimpleNamespace(inner=Slotted())),
    "counts_in_a_namespace": lambda: Layer(counts_in_a_namespace, args=argparse.Namespace(count=0)),
    "caches_a_prior": lambda: Layer(caches_a_prior, prior=None),
    "counts_in_a_list": lambda: Layer(counts_in_a_list, log=[]),
    "counts_in_an_array": lambda: Layer(counts_in_an_array, array=np.zeros(2)),
    "caches_a_table": lambda: Layer(caches_a_table, table=None),
    "caches_in_a_dict": lambda: Layer(caches_in_a_dict, tables={}),
    "spectral_norm": lambda: spectral_norm(parametrizations.spectral_norm),
    "older_spectral_norm": lambda: spectral_norm(nn.utils.spectral_norm),
}


def averages_in_place(self, x):
    self.total.lerp_(x.detach().mean(0), 0.1)
    return x - self.total


def averages_through_data(self, x):
    self.total.data = 0.9 * self.total + 0.1 * x.mean(0)
    return x - self.total


def averages_by_rebinding(self, x):
    self.total = 0.9 * self.total + 0.1 * x.detach().mean(0)
    return x - self.total


def remembers(self, x):
    earlier, self.last = self.last, x.detach()
    return x if earlier is None else x + earlier


def remembers_in_a_list(self, x):
    self.log.append(x.detach().sum())
    return x + sum(self.log)


def keeps_a_number(self, x):
    self.peak = max(self.peak, x.abs().max().item())
    return x / self.peak


def keeps_a_posterior(self, x):
    self.posterior = torch.distributions.Normal(x.detach(), 1.0, validate_args=False)
    return x


def keeps_a_list(self, x):
    self.last = x.detach().tolist()
    return x


def averages_through_numpy(self, x):
    self.total.numpy()[:] += x.detach().float().numpy()[0]
    return x - self.total


def counts_if_large(self, x):
    if x.abs().sum() > 1e-3:
        self.total.add_(1)
    return x + self.total


def counts_if_small(self, x):
    if x.abs().sum() < 100:
        self.count += 1
    return x * self.count


def initialises_from_data(self, x):
    if not self.is_ready:
        self.bias.data.copy_(-x.detach().mean(0))
        self.is_ready = True
    return x


class Observed(FakeQuantize):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


# An example changes them. With each comes the name of what it changes.
LEAKY = {
    "averages_in_place": (lambda: Layer(averages_in_place), "total"),
    "averages_through_data": (lambda: Layer(averages_through_data), "total"),
    "averages_by_rebinding": (lambda: Layer(averages_by_rebinding), "total"),
    "remembers": (lambda: Layer(remembers, last=None), "last"),
    "remembers_in_a_list": (lambda: Layer(remembers_in_a_list, log=[]), "log"),
    "keeps_a_number": (lambda: Layer(keeps_a_number, peak=1e-3), "peak"),
    "keeps_a_posterior": (lambda: Layer(keeps_a_posterior), "posterior"),
    "keeps_a_list": (lambda: Layer(keeps_a_list, last=None), "last"),
    "averages_through_numpy": (lambda: Layer(averages_through_numpy), "total"),
    "counts_if_large": (lambda: Layer(counts_if_large), "total"),
    "counts_if_small": (lambda: Layer(counts_if_small, count=0), "count"),
    "initialises_from_data": (lambda: Layer(initialises_from_data, is_ready=False), "bias"),
    "batch_norm": (lambda: nn.BatchNorm1d(WIDTH, dtype=torch.double), "running_mean"),
    "observer": (Observed, "min_val"),
}


def pruned():
    return prune.l1_unstructured(nn.Linear(WIDTH, WIDTH, dtype=torch.double), "weight", 0.5)


def state_of(model):
    """A copy of all that these modules keep, as a tree of tensors and numbers."""

    def plain(value):
        if isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return plain(vars(value))
        if isinstance(value, Slotted):
            return value.count
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value if not isinstance(each, str)]
        if isinstance(value, torch.Tensor | np.ndarray):
            return torch.as_tensor(value).detach().clone()
        return value

    names = (
        "args",
        "box",
        "count",
        "meter",
        "log",
        "array",
        "table",
        "tables",
        "last",
        "peak",
        "is_ready",
    )
    kept = {
        f"{path}.{name}": getattr(module, name)
        for path, module in model.named_modules()
        for name in names
        if hasattr(module, name)
    }
    return plain({**model.state_dict(), **kept})
