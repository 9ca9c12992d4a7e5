"""Inputs and a reference for the tests of views and masks."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import batchrules


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def coin(*shape):
    return torch.rand(shape) < 0.5


def loop(fn, *batches, dim=0):
    with batchrules.disabled():
        return torch.stack([fn(*xs) for xs in zip(*(b.unbind(dim) for b in batches), strict=True)])


def assert_a_trace_serves_other_batch_sizes(fn, shape):
    traced = make_fx(lambda x: torch.vmap(fn)(x), tracing_mode="symbolic")(rand(11, *shape))
    other = rand(13, *shape)
    torch.testing.assert_close(traced(other), loop(fn, other))
