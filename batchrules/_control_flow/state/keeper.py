"""Decides which edits of state a call makes, whatever passes it takes.

A call tries one policy after another, and starts again from the state that it found whenever its
function does what a policy cannot give.
"""

import dataclasses
import enum
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from batchrules import _audit
from batchrules._control_flow.agreement import splitters
from batchrules._control_flow.draws import Draws
from batchrules._control_flow.state import journal, leftovers
from batchrules._control_flow.state.edits import Edit, are_equal, only_fills, tensors_in
from batchrules._control_flow.state.store import Store
from batchrules._core import attempt, autograd, interrupts, modules, transforms
from batchrules._core.attempt import Record, Verdict

T = TypeVar("T")
Edits = dict[Hashable, Edit]


class Policy(enum.Enum):
    PURE = enum.auto()  # no pass may edit state
    ONCE = enum.auto()  # every pass starts from the same state, and must make the same edits
    AFTER_FIRST = enum.auto()  # the first example runs alone and may edit; then comes PURE
    AFTER_DUMMY = enum.auto()  # a dummy runs first and may edit; then comes PURE
    IN_ORDER = enum.auto()  # a plain loop


class Changed(BaseException):
    """The function edits state in a way that the policy does not allow."""

    def __init__(self, target: Any, key: Any = None) -> None:
        """`target` and `key` are those of an `Edit`."""
        self.target, self.key, self.line = target, key, _audit.users_line()


@dataclasses.dataclass
class Findings:
    """What the passes under one policy have shown."""

    agreed: Edits | None = None  # the edits that each has made
    most_ops: int = 0
    may_follow_a_branch: bool = False  # an edit might differ for another example
    has_escapes: bool = False  # a tensor of an example is kept outside the modules
    stopped_by: Changed | None = None
    # The writes of an example's values in the running pass. Each counts if it changes anything.
    suspects: list[Changed] = dataclasses.field(default_factory=list)
    borrowed: dict[int, Record | None] = dataclasses.field(default_factory=dict)  # see `_is_own`


class _Running(threading.local):
    keepers: tuple["Keeper", ...] = ()  # the outermost first


running = _Running()


class Keeper:
    """Keeps the state of one call of `batchrules.vmap` or of a gradient function.

    Args:
        named: Objects that the user's function is known to reach.
        differentiates: Whether that function is the loss of a gradient function.
        is_private: Whether no example may reach another.
        name_of: Gives the name of a tensor that is in no module, or "".
    """

    def __init__(
        self,
        name: str,
        named: list[Any],
        differentiates: bool = False,
        is_private: bool = False,
        name_of: Callable[[Tensor], str] = lambda _: "",
    ) -> None:
        self._name, self._named, self._name_of_tensor = name, named, name_of
        self.differentiates, self.is_private = differentiates, is_private
        self._level, self._first_node = transforms.current_level(), autograd.next_node_number()
        self.policy, self.findings = Policy.PURE, Findings()
        self.change: tuple[str, str] | None = None  # what ended the first policy, and the line
        self._stores: list[Store] = []  # the last is in use, and the others' edits have been made
        self.known: set[int] = set()  # the ids of the modules that the last one has
        self.record: Record | None = None  # of the pass that is running
        self.swaps: list[modules.Swap] = []  # that functional_call has made in that pass
        # Whether no other example shares the memory of the argument with this number.
        self.has_own_rows: Callable[[int], bool] = lambda _: False

    def run(self, policies: Sequence[Policy], compute: Callable[[], T], draws: Draws) -> T:
        """`compute` runs the passes, and is called again for each policy that is tried.

        An error leaves the state and the thread as they were, wherever it comes from.
        """
        outer, attempts = running.keepers, splitters.by_level

        def give_up(error: BaseException) -> None:
            if not isinstance(error, Exception):
                interrupts.free_frames(error)
            _leave(outer, restore=True)
            splitters.by_level = attempts
            self._put_back(starts_again=False)

        try:
            try:
                running.keepers = (*outer, self)
                attempt.open_scope()
                modules.listen(running.keepers)
                result = draws.isolated(lambda: self._try_each(policies, compute, draws))
                _leave(outer, restore=False)
                return result
            except BaseException as error:
                give_up(error)
                raise
        except BaseException as error:
            give_up(error)  # again, since an interrupt may have stopped the first time
            raise

    def _try_each(self, policies: Sequence[Policy], compute: Callable[[], T], draws: Draws) -> T:
        for policy in policies:
            store = self._start(policy)
            try:
                result = compute()
            except Changed as change:
                target, key, line = change.target, change.key, change.line
            else:
                if policy is Policy.IN_ORDER:
                    self.findings.agreed = self._undo_pass(may_read_example=True)
                self._make(self.findings.agreed)
                return result
            self._put_back(starts_again=True)
            self.change = self.change or (self._name_of(store, target, key), line)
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

    def _start(self, policy: Policy) -> Store:
        """Takes the present state as the one that each pass starts from."""
        store = Store(self._named)
        self._stores.append(store)
        self.policy, self.findings, self.known = policy, Findings(), store.known
        attempt.forget_storages()
        return store

    def _make(self, edits: Edits | None) -> None:
        if edits:
            self._stores[-1].apply(list(edits.values()))

    def _put_back(self, starts_again: bool) -> None:
        self.record, self.swaps, self.findings = None, [], Findings()
        while self._stores:
            if starts_again:  # after an error, an example's edits of itself stay, as in a loop
                self._stores[-1].own.undo()
            self._stores[-1].undo()
            self._stores.pop()

    def _name_of(self, store: Store, target: Any, key: Any = None) -> str:
        """The modules must hold their own tensors, and not those of `functional_call`."""
        with attempt.unseen():
            if name := store.name_of(target, key):
                return name
            if not isinstance(target, Tensor):
                return key if isinstance(key, str) else "a module's attribute"
            return self._name_of_tensor(target) or f"a tensor of shape {tuple(target.shape)}"

    def keep(self, edits: Edits) -> None:
        """Makes these edits now. Later passes start from the result, and may make none."""
        self._make(edits)
        self._start(Policy.PURE)

    @property
    def is_watching(self) -> bool:
        return bool(self._stores)

    def leave_to_loop(self) -> None:
        """All examples that are left will run in order, which is all that `vmap` promises."""
        if self.policy is Policy.PURE and not (self.differentiates or self.findings.has_escapes):
            self._make(self.findings.agreed)
            self._stores, self.findings = [], Findings()
            modules.listen(running.keepers[:-1])

    # What follows is called during a pass.

    def begin_pass(self, record: Record) -> None:
        record.in_order = self.policy is Policy.IN_ORDER
        record.differentiates, record.is_private = self.differentiates, self.is_private
        self._stores[-1].begin_pass(is_alone=not record.level)
        self.record, self.swaps, self.findings.suspects = record, [], []

    def meet(self, module: nn.Module) -> None:
        if self.record is not None:
            self._stores[-1].meet(module)

    def swapped(self, swap: modules.Swap) -> None:
        if self.record is not None:
            self.swaps.append(swap)
            self._stores[-1].meet_tensors(swap.new)

    @property
    def has_written(self) -> bool:
        """Whether a tensor has been edited, or has had its `.data` assigned to."""
        return bool(self._stores[-1].journal)

    def allows_edit(
        self, target: Tensor, kind: int, reads_example: bool, is_recorded: bool
    ) -> bool:
        """Saves the tensor if the pass may go on to edit it. See `attempt.before_edits`."""
        store, is_own = self._stores[-1], self._is_own(target, kind)
        # A gradient function's examples are detached, so that the batch gets no history.
        adds_history = is_recorded and not (is_own and self.differentiates)
        if adds_history or not journal.can_save(target):
            if self.policy is not Policy.IN_ORDER:
                self.findings.stopped_by = self.findings.stopped_by or Changed(target)
            return self.policy is Policy.IN_ORDER
        if kind == attempt.ASSIGNED:
            store.journal.save_binding(target)
        else:
            (store.own if is_own else store.journal).save(target)
        if not is_own and (reads_example or kind >= 0) and self.policy is not Policy.IN_ORDER:
            self.findings.suspects.append(Changed(target))
        return True

    def _is_own(self, target: Tensor, kind: int) -> bool:
        """Whether the memory belongs to the running example alone."""
        if kind != attempt.BORROWED or not self.is_private:
            return kind >= 0 and self.has_own_rows(kind)
        # An array that the function has just made has a new address in each pass. One that outlives
        # the pass has the same. The dummies see to it that there is a second pass to tell by.
        self.findings.may_follow_a_branch = True
        return self.findings.borrowed.setdefault(target.data_ptr(), self.record) is self.record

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
            assert self.findings.stopped_by
            raise self.findings.stopped_by

    def accept(self, record: Record) -> None:
        """Ends a pass whose results count. They must have been used, and its wrappers let go."""
        if self.policy is Policy.IN_ORDER:
            self._stores[-1].save_unseen_edits()
            self._stores[-1].let_go_if_unchanged()
            return
        findings, edits = self.findings, self.edits_of(record)
        if self.policy is Policy.AFTER_FIRST:
            self.keep(edits)
            return
        findings.most_ops = max(findings.most_ops, record.ops)
        if edits or findings.suspects or findings.agreed:
            self._agree(edits)
            # A loop would fill a cache once too, so only privacy asks what caused that.
            matters = (
                self.is_private or not all(map(only_fills, edits.values())) or findings.suspects
            )
            if self.differentiates and matters and (record.read_a_value or not record.level):
                findings.may_follow_a_branch = True
        findings.agreed = edits

    def discard(self, record: Record) -> None:
        """Ends a pass that was abandoned."""
        self._save_unseen_edits(record)
        self.swaps = []
        self._stores[-1].undo()
        leftovers.release_wrappers(self._level, is_empty=not record.batch_size)

    def edits_of(self, record: Record) -> Edits:
        """Ends a pass that ran to its end. Returns its edits, which it has undone."""
        self._save_unseen_edits(record)
        edits = self._undo_pass(may_read_example=self.policy is Policy.AFTER_FIRST)
        has_escapes = leftovers.release_wrappers(self._level, is_empty=False)
        if has_escapes or (not self.differentiates and attempt.any_stepped_alive()):
            self.findings.has_escapes = True
        return edits

    def confirm(self, dummies: Edits) -> None:
        """Takes the edits of the dummies in place of the examples' own, which must equal them."""
        self._agree(dummies)
        self.findings.agreed = dummies

    def _save_unseen_edits(self, record: Record) -> None:
        store = self._stores[-1]
        if not record.level and (lost := store.save_unseen_edits()) is not None:
            raise RuntimeError(
                f"{self._name}: compiled code has edited {self._name_of(store, lost)} in place, "
                "which cannot be undone. Pass the model as it was before torch.compile."
            )

    def _undo_pass(self, may_read_example: bool) -> Edits:
        edits, swaps, self.swaps = self._stores[-1].undo(), self.swaps, []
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
        edits = [edit for edit in edits if leftovers.matters(edit) or is_new(edit)]
        for suspect in () if may_read_example else self.findings.suspects:
            if any(leftovers.is_of_memory(edit, suspect.target) for edit in edits):
                raise suspect
        return {edit.key: edit for edit in edits}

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
        elif self.findings.agreed is not None:
            raise_unless_equal(self.findings.agreed, edits)


def raise_unless_equal(first: Edits, second: Edits) -> None:
    for key, edit in {**first, **second}.items():
        if key not in first or key not in second or not are_equal(first[key].new, edit.new):
            raise Changed(edit.target, edit.name)


def _leave(outer: tuple[Keeper, ...], restore: bool) -> None:
    attempt.close_scopes(len(outer), restore)
    modules.listen(outer)
    running.keepers = outer


attempt.before_edits(lambda target, scope, *edit: running.keepers[scope].allows_edit(target, *edit))
