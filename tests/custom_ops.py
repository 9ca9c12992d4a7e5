"""Throwaway ops, for tests that need one without a rule or with a bad one."""

import itertools

import torch

_library = torch.library.Library("throwaway", "DEF")
_numbers = itertools.count()


def define(kernel, signature="(Tensor x) -> Tensor", vmap=None):
    """A new op. Its rule, if any, is in the form that `torch.library.register_vmap` takes."""
    name = f"op{next(_numbers)}"
    _library.define(name + signature)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, _not_differentiable(name), "Autograd")
    op = getattr(torch.ops.throwaway, name).default
    if vmap:
        torch.library.register_vmap(op, vmap, lib=_library)
    return op


def _not_differentiable(name):
    def kernel(*args):
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.throwaway, name)(*args)

    return kernel
