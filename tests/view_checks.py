"""Inputs and a reference for the tests of views and masks."""

import torch

import batchrules


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def coin(*shape):
    return torch.rand(shape) < 0.5


def loop(fn, *batches, dim=0):
    with batchrules.disabled():
        return torch.stack([fn(*xs) for xs in zip(*(b.unbind(dim) for b in batches), strict=True)])
