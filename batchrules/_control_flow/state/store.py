"""The state that a call's passes start from: it lists what a pass has edited, and undoes that."""

import functools
import gc
import inspect
import weakref
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from batchrules._control_flow.state.edits import Edit
from batchrules._control_flow.state.holders import name_of
from batchrules._control_flow.state.journal import Journal
from batchrules._control_flow.state.snapshot import Snapshot
from batchrules._core import modules


def named_by(func: Any) -> list[Any]:
    """The function, and the objects that it is bound to, closes over or names as globals."""
    found = [func]
    if isinstance(func, FunctionType):
        found.append(func := inspect.unwrap(func))
    if isinstance(func, functools.partial):
        found += *func.args, *func.keywords.values(), (func := func.func)
    if isinstance(func, MethodType):
        found += func.__self__, (func := func.__func__)
    if isinstance(func, FunctionType):
        found += map(func.__globals__.get, func.__code__.co_names)
        found += gc.get_referents(*func.__closure__ or ())
    return found


def _is_being_built(module: nn.Module) -> bool:
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module
    ):
        frame = frame.f_back
    return frame is not None or "_modules" not in vars(module)


class Store:
    """`named` are objects that outlive the call, and that the function is known to reach."""

    def __init__(self, named: list[Any]) -> None:
        self.journal = Journal()
        # Edits of an example's own memory stay when its pass ends. Only a new start undoes them.
        self.own = Journal()
        self.known: set[int] = set()
        self._lasting = Snapshot(self.known)
        # A module that only one pass has met may be that pass's own, and must be let go after it.
        self._recent: Snapshot | None = None
        self._met: dict[int, weakref.ref[nn.Module]] = {}
        self._is_alone = False
        self._dicts = [x for x in named if type(x) is dict and x]
        for value in named:
            if isinstance(value, nn.Module):
                self._lasting.add(value)
        if (cache := modules.parametrization_cache()) is not None:
            self._lasting.add(cache)

    def begin_pass(self, is_alone: bool) -> None:
        if is_alone and not self._is_alone:
            self._lasting.unseen_edits()  # the watch has seen those of the batched passes
            self._lasting.keep_spares()
        self._is_alone = is_alone

    def meet(self, module: nn.Module) -> None:
        key, snapshot = id(module), self._lasting
        if key in self.known:
            return
        if _is_being_built(module):  # so it is the pass's own, even if a cache will keep it
            self.known.add(key)
            return
        if self._recent or key not in self._met or self._met[key]() is not module:
            self._met[key] = weakref.ref(module)
            snapshot = self._recent = self._recent or Snapshot(self.known)
        snapshot.add(module)
        if self._is_alone:
            snapshot.keep_spares()

    def meet_tensors(self, tensors: dict[str, Tensor]) -> None:
        """`functional_call` writes each rebound buffer back to the dict that these came from."""
        for each in self._dicts:
            name, value = next(iter(each.items()), ("", None))
            if value is not None and tensors.get(name) is value:
                self._lasting.add(each)

    def _snapshots(self) -> list[Snapshot]:
        return [self._lasting, self._recent] if self._recent else [self._lasting]

    def save_unseen_edits(self) -> Tensor | None:
        """After an example has run alone. Returns an edited tensor that cannot be put back."""
        lost = None
        for snapshot in self._snapshots():
            for tensor, spare in snapshot.unseen_edits():
                if self.journal.has(tensor):
                    continue
                if spare is None:
                    lost = tensor
                else:
                    self.journal.save(tensor, spare)
        return lost

    def let_go_if_unchanged(self) -> None:
        if self._recent and not self._recent.has_changed():
            self._let_go()

    def _let_go(self) -> None:
        if self._recent:
            self.known.difference_update(self._recent.ids)
            self._recent = None

    def undo(self) -> list[Edit]:
        """Returns the edits that it has undone."""
        edits = []
        if self.journal:
            edits = self.journal.edits()
            self.journal.undo()
        for snapshot in self._snapshots():
            if snapshot.has_changed():
                edits += snapshot.edits()
                snapshot.restore()
        self._let_go()
        return edits

    def apply(self, edits: list[Edit]) -> None:
        """Makes edits that were undone, so that `undo` can still take them back."""
        for edit in edits:
            if isinstance(edit.target, Tensor):
                self.journal.save(edit.target)
            elif edit.module and (module := edit.module()) is not None:
                self._lasting.add(module)
        for edit in edits:
            edit.apply()

    def name_of(self, target: Any, key: Any = None) -> str | None:
        met = [module for reference in self._met.values() if (module := reference()) is not None]
        roots = [*self._lasting.roots, *met]
        inner = {id(x) for root in roots for x in root.modules() if x is not root}
        return name_of([root for root in roots if id(root) not in inner], target, key)
