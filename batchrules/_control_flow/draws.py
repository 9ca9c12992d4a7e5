"""Keeps `randomness` true when the examples of one call run in several passes.

"same" starts each pass from the same state. "different" replays the draws that an example made
before its group was abandoned: drawing afresh would favour the outcomes that cause no split.
generators.py keeps what is rewound apart from the draws of other threads.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from batchrules._control_flow import generators
from batchrules._control_flow.generators import States
from batchrules._core import autograd, hooks, schemas, transforms

aten = torch.ops.aten
T = TypeVar("T")

# The ops that all other random ops end in.
_PRIMITIVES = """
    bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal
    normal_ poisson rand rand_like randint randint_like randn randn_like random_ randperm uniform_
    _sample_dirichlet _standard_gamma
"""

# The draws of a group so far: the distribution's name, and the values with the examples in dim 0.
Tape = list[tuple[str, Tensor]]


def rows_of(tape: Tape, places: list[int]) -> Tape:
    with transforms.outside_transforms():
        return [(name, values[places]) for name, values in tape]


class _Following(threading.local):
    def __init__(self) -> None:
        self.calls: list[Draws] = []  # the outermost first


_following = _Following()
_installing = threading.Lock()


class Draws:
    """The random state of one call. A pass is one attempt at a group, or one example of a loop."""

    def __init__(self, randomness: str, tensors: Iterable[Any]) -> None:
        self.randomness = randomness
        self.tape: Tape = []
        self._position = self._level = 0
        if randomness != "error":
            self._devices = {x.device for x in tensors if isinstance(x, Tensor)}
            self._first = self._start = States(self._devices)
        self._ends: list[States] = []

    def isolated(self, func: Callable[[], T]) -> T:
        """Runs `func`, which must hold all passes and all calls that undo draws. It may nest."""
        calls = _following.calls
        try:
            if self.randomness == "error":
                return func()
            with _hooked():
                return generators.isolated(func, with_globals=self.randomness == "same")
        except BaseException:
            _following.calls = calls  # an interrupt may have skipped the end of `following`
            raise

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A block in which each draw passes through this object."""
        calls = _following.calls
        try:
            _following.calls = [*calls, self]
            with _hooked(), autograd.on_this_thread():
                yield
        finally:
            _following.calls = calls

    @staticmethod
    def are_followed() -> bool:
        return bool(_following.calls)

    def begin(self, tape: Tape, level: int = 0) -> None:
        """Start a pass: in the vmap at `level`, or with no level for one example of a loop."""
        self.tape, self._position, self._level = tape.copy(), 0, level
        if self.randomness == "same":
            self._start.restore()
        elif self.randomness == "different" and level:
            self._start, self._globals = States(self._devices), generators.global_positions()

    def rewind(self) -> None:
        """Undo an attempt's draws."""
        if self.randomness != "error":
            self._start.restore()

    def restart(self) -> None:
        """Undo the draws of every pass so far."""
        self._ends = []
        if self.randomness != "error":
            self._first.restore()

    def torch_has_drawn(self) -> bool:
        return self.randomness == "different" and self._start.torch_has_moved()

    def others_have_drawn(self) -> bool:
        """Whether the attempt drew from NumPy or `random`, once for all its examples."""
        return self.randomness == "different" and self._globals != generators.global_positions()

    def end(self) -> None:
        """A pass has given its result."""
        if self.randomness == "same":
            end = self._start.now()
            if end != self._start and end not in self._ends[:2]:
                self._ends[1:] = [end]

    def finish(self) -> None:
        """Leave the generators where the next call will not repeat a draw of this one."""
        if self._ends:
            self._ends[-1].restore()
        if len(self._ends) > 1:
            self._ends[0].reseed_where_unlike(self._ends[1])

    def _admit(self, generator: Any) -> None:
        if self.randomness == "error":
            raise RuntimeError(
                "vmap: the function draws random numbers in randomness error mode. Pass "
                'randomness="different" for a draw for each example, or "same" to share one.'
            )
        is_users = not generators.is_default(generator)
        if is_users and (self._level or self.randomness == "same"):
            self._start.add(generator)

    def _mimics_vmap(self) -> bool:
        """Whether this draw must be made as vmap makes it, though it may be in a plain loop."""
        if self._level or self._position < len(self.tape):
            return True
        # A second pass may come after the call, where it would draw as stock does.
        return self.randomness == "same" and not autograd.may_be_recomputed()

    def _examples_first(self, drawn: Tensor) -> Tensor | None:
        values, levels = transforms.unwrap(drawn)
        with transforms.outside_transforms():
            if not self._level:
                return values.data[None]
            if self._level in levels:
                return values.data.movedim(levels.index(self._level), 0)
        return None

    def _replay(self, name: str, drawn: Tensor) -> None:
        if self._position == len(self.tape) or (values := self._examples_first(drawn)) is None:
            return
        earlier_name, earlier = self.tape[self._position]
        if (earlier_name, earlier.shape) != (name, values.shape):  # it has gone another way
            del self.tape[self._position :]
            return
        with transforms.outside_transforms():
            values.copy_(earlier)
        self._position += not self._level

    def _record(self, name: str, drawn: Tensor) -> None:
        if self.randomness != "different" or not self._level:
            return
        if (values := self._examples_first(drawn)) is not None:
            if self._position == len(self.tape):
                with transforms.outside_transforms():
                    self.tape.append((name, values.clone()))
            self._position += 1


def _draw(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if not (calls := _following.calls):
        return _from_own_generator(op, *args, **kwargs)
    generator = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)
    for call in calls:
        call._admit(generator)
    name = op.overloadpacket.__name__
    in_place = name.endswith("_")
    if in_place and not args[0].is_contiguous() and _in_logical_order(calls):
        drawn = torch.empty_like(args[0], memory_format=torch.contiguous_format)
        return args[0].copy_(_draw(op, drawn, *args[1:], **kwargs))
    drawn = _from_own_generator(op, *args, **kwargs)
    for call in calls:
        call._replay(name.rstrip("_"), drawn)
    for call in calls:
        call._record(name.rstrip("_"), drawn)
    return drawn


def _from_own_generator(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the op, with this thread's generator in place of the CPU's default one."""
    if device := kwargs.get("device"):
        on_cpu = device.type == "cpu"
    else:
        on_cpu = all(x.is_cpu for x in args if isinstance(x, Tensor))
    if on_cpu and (twin := schemas.with_generator(op)):
        place = schemas.argument_position(twin, "generator")
        given = args[place] if place < len(args) else kwargs.get("generator")
        if generators.is_default(given) and (own := generators.own_generator()):
            return twin(*args[:place], **kwargs | {"generator": own})
    return op(*args, **kwargs)


def _in_logical_order(calls: list[Draws]) -> bool:
    """A plain op fills its tensor in memory order, but under vmap in the order of the dims."""
    return any(call.randomness == "same" and call._mimics_vmap() for call in calls)


def _dropout(self: Tensor, p: float, train: bool | None) -> Any:
    if train is False or p in (0, 1):
        return NotImplemented
    like = self.detach()
    if transforms.is_vmapped():  # an empty draw is batched wherever the examples' draws differ
        like = like + torch.rand(0, dtype=self.dtype, device=self.device).sum()
    mask = _draw(aten.bernoulli_.float, torch.empty_like(like), 1 - p)
    return self * mask * (1 / (1 - p)), mask.bool()


def rrelu_from_draws(self: Tensor, lower: float, upper: float, draws: Tensor) -> Tensor:
    """Computes `rrelu` in training mode from draws that are uniform in [0, 1)."""
    return (self * torch.where(self <= 0, lower + (upper - lower) * draws, 1)).contiguous()


def _rrelu(
    self: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Any:
    if not training or lower > upper:
        return NotImplemented
    options = {"generator": generator, "dtype": self.dtype, "device": self.device}
    return rrelu_from_draws(self, lower, upper, _draw(aten.rand.generator, self.shape, **options))


def _rrelu_(self: Tensor, *args: Any) -> Any:
    result = _rrelu(self.clone(), *args)
    return result if result is NotImplemented else self.copy_(result)


# Ops that draw and use the draws in one kernel, outside vmap. Each is written here as two steps.
_FUSED: dict[OpOverload, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.rrelu.default: _rrelu,
    aten.rrelu_.default: _rrelu_,
}


def _draw_fused(op: OpOverload, /, *args: Any) -> Any:
    followed = any(call.randomness == "error" or call._mimics_vmap() for call in _following.calls)
    if followed or (args[0].is_cpu and not schemas.with_generator(op)):
        result = _FUSED[op](*args)
        if result is not NotImplemented:
            return result
    return _from_own_generator(op, *args)


def _hooked() -> Any:
    if not _install_hooks.cache_info().currsize:  # so that an interrupt rarely meets the lock
        with _installing:
            _install_hooks()
    return hooks.ops_hooked()


@functools.cache
def _install_hooks() -> None:
    named = lambda names: [op for x in names.split() for op in schemas.overloads(getattr(aten, x))]
    hooks.hook_ops(named(_PRIMITIVES), _draw)
    hooks.hook_ops(_FUSED, _draw_fused)
    hooks.hook_ops(named("rrelu_with_noise rrelu_with_noise_"), _from_own_generator)
