"""Takes the transforms off the tensors that a pass leaves in a module, or anywhere else."""

from collections.abc import Callable

from torch import Tensor

from batchrules._control_flow.state.edits import Edit, are_equal, tensors_in
from batchrules._core import attempt, transforms


def lasting_edits(
    edits: list[Edit], swapped: set[int], has_graph: Callable[[Tensor], bool]
) -> list[Edit]:
    """Leaves out the edits that belong to the pass and not to the model. There are three kinds.

    - Those of a module that the pass made for itself, and that has died.
    - A list of the tensors that `functional_call` put in, whose ids are `swapped`. An RNN has one.
    - A cached value for which `has_graph` holds, since it would give no gradient in a later call.
      Its module's other attributes go with it, as they may say that the cache is filled.
    """
    tensors = {edit.key: tensors_in(edit.new) for edit in edits}
    is_dead = lambda edit: edit.module is not None and edit.module() is None
    edits = [x for x in edits if not is_dead(x) and swapped.isdisjoint(map(id, tensors[x.key]))]

    def may_be_cache(edit: Edit) -> bool:
        return not (edit.replaces_buffer or any(map(attempt.reads_example, tensors[edit.key])))

    owner = lambda edit: id(edit.module() if edit.module else edit.target)
    stale = {owner(x) for x in edits if may_be_cache(x) and any(map(has_graph, tensors[x.key]))}
    return [edit for edit in edits if not (owner(edit) in stale and may_be_cache(edit))]


def is_of_memory(edit: Edit, tensor: Tensor) -> bool:
    with attempt.unseen():
        return isinstance(edit.target, Tensor) and transforms.share_memory(edit.target, tensor)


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
