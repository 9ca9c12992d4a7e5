"""The state that a call's passes start from: it lists what a pass has edited, and undoes that."""

import weakref
from typing import Any

from torch import Tensor, nn

from batchrules._control_flow.state.edits import Edit
from batchrules._control_flow.state.journal import Journal
from batchrules._control_flow.state.snapshot import Snapshot, name_of


class Store:
    """`lasting` are modules and containers that are known to outlive the call."""

    def __init__(self, lasting: list[Any]) -> None:
        self.journal = Journal()
        # Edits of an example's own memory stay when its pass ends. Only a new start undoes them.
        self.own = Journal()
        # A module that only one pass has met may be that pass's own, and must be let go after it.
        self.known: set[int] = set()
        self._lasting = Snapshot(self.known)
        self._recent: Snapshot | None = None
        self._met: dict[int, weakref.ref[nn.Module]] = {}
        self._is_alone = False
        for root in lasting:
            self._lasting.add(root)

    def begin_pass(self, is_alone: bool) -> None:
        if is_alone and not self._is_alone:
            self._lasting.unseen_edits()  # the watch has seen those of the batched passes
            self._lasting.keep_spares()
        self._is_alone = is_alone

    def meet(self, module: nn.Module) -> None:
        key, snapshot = id(module), self._lasting
        if key in self.known:
            return
        if self._recent or key not in self._met or self._met[key]() is not module:
            self._met[key] = weakref.ref(module)
            snapshot = self._recent = self._recent or Snapshot(self.known)
        snapshot.add(module)
        if self._is_alone:
            snapshot.keep_spares()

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
            self.known -= self._recent.ids
            self._recent = None

    def take_edits(self) -> list[Edit]:
        """Undoes the edits, and returns them."""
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

    def undo(self) -> None:
        self.journal.undo()
        for snapshot in self._snapshots():
            if snapshot.has_changed():
                snapshot.restore()

    def name_of(self, target: Any, key: Any = None) -> str | None:
        met = [module for reference in self._met.values() if (module := reference()) is not None]
        roots = [*self._lasting.roots, *met]
        inner = {id(x) for root in roots for x in root.modules() if x is not root}
        return name_of([root for root in roots if id(root) not in inner], target, key)
