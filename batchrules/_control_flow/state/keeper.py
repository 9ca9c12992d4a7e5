"""Decides which edits of state a call makes, whatever passes it takes.

A call tries one policy after another, and starts again from the state that it found whenever its
function does what a policy cannot give.
"""

import enum
import functools
import gc
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from batchrules import _audit
from batchrules._control_flow.agreement import splitters
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.state import journal, leftovers
from batchrules._control_flow.state.edits import Edit, are_equal, tensors_in
from batchrules._control_flow.state.store import Store
from batchrules._core import attempt, autograd, modules, transforms
from batchrules._core.attempt import Record, Verdict

T = TypeVar("T")
Edits = dict[Hashable, Edit]


class Policy(enum.Enum):
    PURE = enum.auto()  # no pass may edit state
    ONCE = enum.auto()  # every pass starts from the same state, and must make the same edits
    AFTER_FIRST = enum.auto()  # the first example runs alone and may edit; the rest is as PURE
    AFTER_DUMMY = enum.auto()  # a dummy runs first and may edit; the rest is as PURE
    IN_ORDER = enum.auto()  # a plain loop


class Changed(BaseException):
    """The function edits state in a way that the policy does not allow."""

    def __init__(self, target: Any, key: Any = None) -> None:
        """`target` and `key` are those of an `Edit`."""
        self.target, self.key, self.line = target, key, _audit.users_line()


class _Running(threading.local):
    keepers: tuple["Keeper", ...] = ()  # the outermost first


running = _Running()


class Keeper:
    """Keeps the state of one call of `batchrules.vmap` or of a gradient function.

    Args:
        func: The user's function.
        differentiates: Whether that is the loss of a gradient function.
        is_private: Whether no example may reach another.
    """

    policy: Policy
    known: set[int]  # the ids of the modules whose state is saved
    _agreed: Edits | None  # the edits of the passes so far

    def __init__(
        self, name: str, func: Any, differentiates: bool = False, is_private: bool = False
    ) -> None:
        self._name, self._func = name, func
        self.differentiates, self._is_private = differentiates, is_private
        self.change: tuple[str, str] | None = None  # what ended the first policy, and the line
        self.known = set()
        self.record: Record | None = None  # of the pass that is running
        self.swaps: list[modules.Swap] = []  # that functional_call has made in that pass
        # Whether no other example or argument shares the memory of the argument with this number.
        self.is_own: Callable[[int], bool] = lambda _: False
        # The name of a tensor that is in no module, or "".
        self.name_of: Callable[[Tensor], str] = lambda _: ""
        self._level, self._first_node = transforms.current_level(), autograd.next_node_number()
        self._stores: list[Store] = []  # the last is in use, and the others' edits have been kept

    def run(self, policies: Sequence[Policy], compute: Callable[[], T], draws: Draws) -> T:
        """`compute` runs the passes, and is called again for each policy that is tried.

        An error leaves the state and the thread as they were, wherever it comes from.
        """
        outer, attempts = running.keepers, splitters.by_level
        try:
            running.keepers = (*outer, self)
            attempt.open_scope()
            modules.listen(running.keepers)
            result = draws.isolated(lambda: self._try_each(policies, compute, draws))
            _leave(outer, restore=False)
            return result
        except BaseException as error:
            if not isinstance(error, Exception):
                # A generator that an interrupt has left inside its `with` exits when it is freed.
                traceback.clear_frames(error.__traceback__)
            _leave(outer, restore=True)
            splitters.by_level = attempts
            self._put_back(starts_again=False)
            raise

    def _try_each(self, policies: Sequence[Policy], compute: Callable[[], T], draws: Draws) -> T:
        for self.policy in policies:
            self._start()
            try:
                result = compute()
            except Changed as change:
                target, key, line = change.target, change.key, change.line
            else:
                if self.policy is Policy.IN_ORDER:
                    self._agreed = self._take_edits(may_read_example=True)
                _apply(self._agreed or {})
                return result
            self._put_back(starts_again=True)
            self.change = self.change or (self._name_of(target, key), line)
            leftovers.release_wrappers(self._level, is_empty=False)
            draws.restart()
        assert self.change
        raise RuntimeError(
            f"{self._name}: an example changes {self.change[0]}, which would then reveal it, and "
            "pass it on to the other examples. Make the model leave it alone: put a BatchNorm in "
            "eval mode or replace it with GroupNorm, turn an observer off, drop an embedding's "
            "max_norm, or return the value with has_aux=True. If it is set only once, first run "
            "the model on an example that is not private."
        )

    def _start(self) -> None:
        """Takes the present state as the one that each pass starts from."""
        cache = modules.parametrization_cache()
        self._store = Store(_modules_of(self._func) + ([] if cache is None else [cache]))
        self._stores.append(self._store)
        self.known = self._store.known
        self._agreed = None
        self._refused: Changed | None = None
        self._borrowed: dict[int, Record | None] = {}  # the pass that edited each address
        self._is_first = self.policy is Policy.AFTER_FIRST and len(self._stores) == 1
        self.may_follow_a_branch = self.has_escapes = False
        self.most_ops = 0
        attempt.forget_storages()

    def _put_back(self, starts_again: bool) -> None:
        self.record, self.swaps, self._agreed = None, [], None
        while self._stores:
            if starts_again:  # after an error, an example's edits of itself stay, as in a loop
                self._stores[-1].own.undo()
            self._stores[-1].undo()
            self._stores.pop()

    @property
    def has_kept_edits(self) -> bool:
        return len(self._stores) > 1

    def keep(self, edits: Edits) -> None:
        """Makes these edits now. Later passes start from the result, and may make none."""
        for edit in edits.values():
            if isinstance(edit.target, Tensor):
                self._store.journal.save(edit.target)
            elif edit.module and (module := edit.module()) is not None:
                self._store.meet(module)
        _apply(edits)
        self._start()

    @property
    def is_watching(self) -> bool:
        return bool(self._stores)

    def leave_to_loop(self) -> None:
        """All examples that are left will run in order, so under PURE they need no watching."""
        if self.policy is Policy.PURE and not self.has_escapes:
            _apply(self._agreed or {})
            self._stores, self._agreed = [], None

    # What follows is called during a pass.

    def begin_pass(self, record: Record) -> None:
        record.in_order = self.policy is Policy.IN_ORDER
        record.differentiates, record.is_private = self.differentiates, self._is_private
        self._store.begin_pass(is_alone=not record.level)
        self.record, self.swaps = record, []

    def meet(self, module: nn.Module) -> None:
        if self.record is not None:  # between passes the modules are in no danger
            self._store.meet(module)

    @property
    def has_written(self) -> bool:
        """Whether a tensor has been edited, or has had its `.data` assigned to."""
        return bool(self._store.journal)

    def allows_edit(
        self, target: Tensor, argument: int, reads_example: bool, is_recorded: bool
    ) -> bool:
        """Saves the tensor if the pass may go on to edit it. See `attempt.before_edits`."""
        if argument == attempt.ASSIGNED and journal.can_save(target):
            self._store.journal.save_binding(target)  # the new value is judged after the pass
            return True
        if argument == attempt.BORROWED and self._is_private:
            # The array is the pass's own unless another pass edits it too, as a dummy's then will.
            is_own = self._borrowed.setdefault(target.data_ptr(), self.record) is self.record
            self.may_follow_a_branch = True
        else:
            is_own = argument >= 0 and self.is_own(argument)
        # A gradient function's examples are detached, so that the batch gets no history.
        adds_history = is_recorded and not (is_own and self.differentiates)
        can_undo = journal.can_save(target) and not adds_history
        is_allowed = is_own or self._is_first or (argument == attempt.SHARED and not reads_example)
        if self.policy is not Policy.IN_ORDER and not (can_undo and is_allowed):
            self._refused = self._refused or Changed(target)
            return False
        if can_undo:
            (self._store.own if is_own else self._store.journal).save(target)
        return True

    def _name_of(self, target: Any, key: Any = None) -> str:
        """The modules must hold their own tensors, and not those of `functional_call`."""
        with attempt.unseen():
            if name := self._store.name_of(target, key):
                return name
            if not isinstance(target, Tensor):
                return "a module's attribute"
            return self.name_of(target) or f"a tensor of shape {tuple(target.shape)}"

    # What follows is called after one.

    def raise_if_stopped(self, record: Record, line: str = "") -> None:
        """`line` is the one at which the pass ended, if that is known."""
        self.record = None
        if record.verdict == Verdict.ESCAPED:
            raise RuntimeError(
                f"{self._name}: {line or 'the function'} uses a tensor that has escaped from "
                "inside an earlier run of the function, which kept it outside any module: in a "
                "closure, a global or a cache. That cannot be undone, so the result would be "
                "wrong. Keep it in a module's buffer or attribute, or return it; from a loss, with "
                "has_aux=True."
            )
        if record.verdict == Verdict.EDIT and record.batch_size:
            assert self._refused
            raise self._refused

    def end_pass(self, record: Record, is_complete: bool) -> None:
        """Undoes the pass's edits. Its results must have been used, and its wrappers let go."""
        if self.policy is Policy.IN_ORDER:
            self._store.save_unseen_edits()
            self._store.let_go_if_unchanged()
            return
        is_first, edits = self._is_first, self.finish_pass(record, is_complete)
        if not is_complete:
            return
        if is_first:
            self.keep(edits)
            return
        self.most_ops = max(self.most_ops, record.ops)
        if edits or self._agreed:
            self._agree(edits)
            self.may_follow_a_branch |= self.policy is Policy.ONCE and (
                record.read_a_value or not record.level
            )
        self._agreed = edits

    def finish_pass(self, record: Record, is_complete: bool) -> Edits:
        """Undoes the pass's edits, and returns them if it is complete."""
        if not record.level and (lost := self._store.save_unseen_edits()) is not None:
            raise RuntimeError(
                f"{self._name}: compiled code has edited {self._name_of(lost)} in place, "
                "which cannot be undone. Pass the model as it was before torch.compile."
            )
        if is_complete:
            edits = self._take_edits(self._is_first)
        else:
            edits, self.swaps = {}, []
            self._store.take_edits()
        escapes = leftovers.release_wrappers(self._level, is_empty=not record.batch_size)
        if is_complete and (escapes or (not self.differentiates and attempt.any_stepped_alive())):
            self.has_escapes = True
        return edits

    def _take_edits(self, may_read_example: bool) -> Edits:
        edits, swaps, self.swaps = self._store.take_edits(), self.swaps, []
        if not edits:
            return {}
        swapped = {id(tensor) for swap in swaps for tensor in swap.new.values()}
        del swaps  # they hold modules that may be the pass's own
        edits = leftovers.lasting_edits(edits, swapped, self._has_graph)
        for edit in edits:
            for tensor in tensors_in(edit.new):
                if not may_read_example and attempt.reads_example(tensor):
                    raise Changed(edit.target, edit.name)
                has_graph = self._has_graph(tensor)
                if has_graph or transforms.is_inside(tensor, self._level):
                    leftovers.make_constant(tensor, self._level, detach=has_graph)
        # A value that equals the old one is still worth keeping for its graph.
        is_new = lambda edit: isinstance(edit.new, Tensor) and edit.new.grad_fn is not None
        return {edit.key: edit for edit in edits if leftovers.matters(edit) or is_new(edit)}

    def _has_graph(self, tensor: Tensor) -> bool:
        """Whether it has a graph that ends with its pass."""
        if not (self.differentiates or transforms.has_ended(tensor)):
            return False
        node = tensor.grad_fn
        return node is not None and autograd.node_number(node) >= self._first_node

    def _agree(self, edits: Edits) -> None:
        """Raises unless the policy allows a pass to make these edits."""
        if self.policy is not Policy.ONCE:
            raise_unless_equal({}, {k: x for k, x in edits.items() if leftovers.matters(x)})
        elif self._agreed is not None:
            raise_unless_equal(self._agreed, edits)

    def confirm(self, dummies: Edits) -> None:
        """Takes the edits of the dummies in place of the examples' own, which must equal them."""
        self._agree(dummies)
        self._agreed = dummies


def raise_unless_equal(first: Edits, second: Edits) -> None:
    for key, edit in {**first, **second}.items():
        if key not in first or key not in second or not are_equal(first[key].new, edit.new):
            raise Changed(edit.target, edit.name)


def _apply(edits: Edits) -> None:
    for edit in edits.values():
        edit.apply()


def _leave(outer: tuple[Keeper, ...], restore: bool) -> None:
    attempt.close_scopes(len(outer), restore)
    modules.listen(outer)
    running.keepers = outer


def _modules_of(func: Any) -> list[Any]:
    """Those that the function is, or names. A method that it calls on one gives no other sign."""
    found = [func]
    if isinstance(func, functools.partial):
        found += *func.args, *func.keywords.values(), (func := func.func)
    if isinstance(func, MethodType):
        found += func.__self__, (func := func.__func__)
    if isinstance(func, FunctionType):
        found += map(func.__globals__.get, func.__code__.co_names)
        found += gc.get_referents(*func.__closure__ or ())
    return [each for each in found if isinstance(each, nn.Module)]


attempt.before_edits(lambda target, scope, *edit: running.keepers[scope].allows_edit(target, *edit))
