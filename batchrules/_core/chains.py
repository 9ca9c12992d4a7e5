"""Each op has one chain of rules, whose links may be written in C++ or in Python.

A call meets the links in the order of their stages. Any link may decline, and the call then goes on
to the next, and at last to torch's own kernel.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload

from batchrules._core import plumbing, schemas, slots
from batchrules._core.plumbing import Entry, decompose, differentiate_as, intercept, only_if

# Links sit at these dispatch keys.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"
IN_VMAP = "FuncTorchBatched"
_IN_RANDOM_OP, _IN_OLDER_VMAP = "FuncTorchVmapMode", "Batched"
_AS_DEFINITION, _BEFORE_AUTOGRAD = "CompositeImplicitAutograd", "AutogradCPU"
_ON_EITHER_DEVICE = _BEFORE_AUTOGRAD, "AutogradCUDA"

_C: Any = torch._C  # its stubs lack some of the names used here
# Only builds for phones use this key, so excluding it changes no dispatch. It serves as a flag in
# torch's thread state, which a backward pass inherits. A key that comes before Python's would not
# do, as `__torch_dispatch__` excludes all of those. csrc/core/gate.cpp reads the flag.
_LOOPED_FLAG = _C._parse_dispatch_key("Metal")


class Stage(enum.IntEnum):
    """Says when a call meets a link. The numbers are shared with csrc/core/registry.h."""

    USER = 0  # from fallbacks.register, the latest first
    AUTOCAST = 1  # lets autocast cast the arguments before a rule takes the op apart
    INTERCEPT = 2  # under any transform, before it sees the call
    EMPTY_BATCH = 3  # this and the next two run for each vmap, from the innermost out
    DECOMPOSE = 4  # rewrites the call as one example sees it
    BATCH = 5  # computes the whole batch
    RANDOM = 6  # a random op under vmap, even with no batched argument
    OLDER_VMAP = 7  # the vmap behind is_grads_batched=True
    EAGER = 8  # outside transforms, after enable(eager=True)
    FORWARD_MODE = 9  # outside transforms, if an argument has a tangent
    DERIVATIVE = 10  # for each grad or jvp, if torch's formula would fail it; Python only
    LOOPED = 11  # outside transforms, inside `looped_example()`
    ZERO_TANGENT = 12  # if an argument is a tangent that torch knows to be zero; C++ only


_KEYS = {
    # A call that stock makes as a part of another op does not come before the transforms again.
    Stage.AUTOCAST: (BEFORE_TRANSFORMS, IN_VMAP),
    Stage.INTERCEPT: (BEFORE_TRANSFORMS,),
    Stage.EMPTY_BATCH: (IN_VMAP,),
    Stage.DECOMPOSE: (IN_VMAP,),
    Stage.BATCH: (IN_VMAP,),
    Stage.RANDOM: (_IN_RANDOM_OP,),
    Stage.OLDER_VMAP: (_IN_OLDER_VMAP,),
    Stage.DERIVATIVE: _ON_EITHER_DEVICE,
    Stage.ZERO_TANGENT: ("ZeroTensor",),
}


@dataclass(frozen=True, eq=False)
class Link:
    """One rule in the chain of one op."""

    op: str  # the dispatcher's name, such as "aten::ctc_loss.Tensor"
    stage: Stage
    family: str
    file: str
    # Each dispatch key has a Python function of the op's arguments, or the number of a C++ link.
    kernels: Mapping[str, Callable[..., Any] | int]
    gate: slots.Gate = field(default_factory=slots.Gate)

    @property
    def language(self) -> str:
        return "C++" if isinstance(next(iter(self.kernels.values())), int) else "Python"


@dataclass(frozen=True)
class also_linearized(intercept):
    """An intercept that `torch.func.linearize` meets too, though that is no transform.

    Other forward mode outside transforms keeps stock's results.
    """


@dataclass(frozen=True)
class when_looped(intercept):
    """A rule that is met only inside `looped_example()`, on plain tensors."""


def looped_example(on: bool = True) -> contextlib.AbstractContextManager[Any]:
    """In this block, this thread's ops give one example what it would get in a batch.

    It must hold the backward pass too. With `on=False` the ops are torch's own again.
    """
    return _C._SetExcludeDispatchKeyGuard(_LOOPED_FLAG, on)


def is_looped_example() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_LOOPED_FLAG))


def _keys(op: str, stage: Stage) -> tuple[str, ...]:
    if stage in _KEYS:
        return _KEYS[stage]
    # Replacing a definition also reaches inference mode, fake tensors and export's decompositions.
    if schemas.is_composite(op):
        return (_AS_DEFINITION,)
    return _ON_EITHER_DEVICE if stage == Stage.LOOPED else (_BEFORE_AUTOGRAD,)


def native_links() -> list[Link]:
    """Lists the C++ links, other than those for ops that this version of torch lacks."""
    links = []
    for number, (op, stage, family, file) in enumerate(slots.links()):
        if schemas.find(op):
            kernels = dict.fromkeys(_keys(op, Stage(stage)), number)
            gate = slots.Gate(
                looped=stage == Stage.LOOPED, forward_mode=stage == Stage.FORWARD_MODE
            )
            links.append(Link(op, Stage(stage), family, file, kernels, gate))
    return links


def python_links(
    op: OpOverload, entry: Entry | differentiate_as | only_if, family: str, file: str
) -> list[Link]:
    """Makes the links for one line of a family's table."""
    name = op.name()
    if isinstance(entry, differentiate_as):
        kernels = dict.fromkeys(_KEYS[Stage.DERIVATIVE], functools.partial(entry.fn, op))
        gate = slots.Gate(taken=entry.when, stock_fails=entry.stock_fails.encode())
        return [Link(name, Stage.DERIVATIVE, family, file, kernels, gate)]
    when = entry if isinstance(entry, only_if) else only_if(entry)
    rule = when.rule
    if isinstance(rule, intercept):
        run = plumbing.declining_own_calls(rule.fn)
        stages = [Stage.LOOPED if isinstance(rule, when_looped) else Stage.INTERCEPT]
        stages += [Stage.FORWARD_MODE] * isinstance(rule, also_linearized)
    else:
        packs = schemas.is_looped(name) and not schemas.aliases_an_argument(op)
        run = functools.partial(plumbing.run_packed if packs else plumbing.run_batched, op, rule)
        stages = [Stage.DECOMPOSE if isinstance(rule, decompose) else Stage.BATCH]
    return [
        Link(name, x, family, file, dict.fromkeys(_keys(name, x), run), _gate(op, when, x))
        for x in stages
    ]


def _gate(op: OpOverload, when: only_if, stage: Stage) -> slots.Gate:
    if stage == Stage.FORWARD_MODE:  # Only `also_linearized` has this stage in Python.
        return slots.Gate(forward_mode=True, traced=True)
    return slots.Gate(
        looped=stage == Stage.LOOPED,
        any_of=sum(1 << schemas.argument_position(op, name) for name in when.any_of),
        min_elements=when.min_elements,
        vmapped=when.vmapped,
        # An op that returns a bool may steer code that does have batched tensors.
        skips_plain_calls=stage == Stage.INTERCEPT and schemas.result_types(op) != ["bool"],
        stock_fails=when.stock_fails.encode(),
    )
