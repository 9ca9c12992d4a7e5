"""Takes the transforms off the tensors that a pass leaves in a module, or anywhere else."""

from collections.abc import Callable

from torch import Tensor

from batchrules._control_flow.state.edits import Edit, are_equal, only_fills, tensors_in
from batchrules._core import attempt, storages, transforms


def lasting_edits(
    edits: list[Edit], swapped: set[int], has_graph: Callable[[Tensor], bool]
) -> list[Edit]:
    """Leaves out the edits that belong to the pass and not to the model. There are three kinds.

    - Those of a module that the pass made for itself, and that has died.
    - A list of the tensors that `functional_call` put in, whose ids are `swapped`. An RNN has one.
    - A cache that is filled with a value for which `has_graph` holds, since that would give no
      gradient in a later call. The flags of its module go with it, as they may say that it is full.
    """
    tensors = {edit.key: tensors_in(edit.new) for edit in edits}

    def belongs_to_pass(edit: Edit) -> bool:
        if edit.module is not None and edit.module() is None:
            return True
        added = set(map(id, tensors[edit.key])) - set(map(id, tensors_in(edit.old)))
        return bool(added) and added <= swapped

    def fills_cache(edit: Edit) -> bool:
        new = tensors[edit.key]
        if not any(map(has_graph, new)) or any(map(attempt.reads_example, new)):
            return False
        return [x.shape for x in tensors_in(edit.old)] != [x.shape for x in new]

    def is_flag(edit: Edit) -> bool:
        return not tensors[edit.key] and (only_fills(edit) or isinstance(edit.new, bool))

    edits = [edit for edit in edits if not belongs_to_pass(edit)]
    owner = lambda edit: id(edit.module() if edit.module else edit.target)
    stale = {owner(edit) for edit in edits if fills_cache(edit)}
    return [x for x in edits if not (owner(x) in stale and (fills_cache(x) or is_flag(x)))]


def is_of_memory(edit: Edit, tensor: Tensor) -> bool:
    with attempt.unseen():
        return isinstance(edit.target, Tensor) and storages.share_memory(edit.target, tensor)


def matters(edit: Edit) -> bool:
    """Whether a later example could tell that the edit was made."""
    return not are_equal(edit.old, edit.new)


def make_constant(tensor: Tensor, level: int, detach: bool) -> None:
    """Changes the tensor in place, so wherever it is kept, to one that is outside `level`."""
    with attempt.unwatched():
        constant = transforms.as_constant(tensor, level)
        transforms.exchange(tensor, constant.detach() if detach else constant)


def release_wrappers(level: int, is_empty: bool) -> bool:
    """Deals with the wrappers that have outlived a pass. Returns whether any is now unusable."""
    has_escapes = False
    for tensor in attempt.wrappers_alive():
        if is_empty or tensor.requires_grad or attempt.reads_example(tensor):
            attempt.mark_escaped(tensor)
            has_escapes = True
        else:
            make_constant(tensor, level, detach=False)
    return has_escapes
