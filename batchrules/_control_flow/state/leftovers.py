"""Takes the transforms off the tensors that a pass leaves in a module, or anywhere else."""

from collections.abc import Callable

from torch import Tensor

from batchrules._control_flow.state.edits import Edit, are_equal, tensors_in
from batchrules._core import attempt, transforms


def lasting_edits(
    edits: list[Edit], swapped: set[int], has_graph: Callable[[Tensor], bool]
) -> list[Edit]:
    """Leaves out the edits that belong to the pass and not to the model.

    Args:
        swapped: The ids of the tensors that `functional_call` put in, of which an RNN keeps a list.
        has_graph: Whether a tensor needs the pass's graph. A module that has cached one would give
            no gradient from then on, so it gets back all its attributes, the cache's flags too.
    """
    kept, spoiled = [], []
    for edit in edits:
        tensors = tensors_in(edit.new)
        if (edit.module and edit.module() is None) or not swapped.isdisjoint(map(id, tensors)):
            continue
        may_drop = not edit.replaces_buffer and not any(map(attempt.reads_example, tensors))
        if may_drop and any(map(has_graph, tensors)):
            spoiled.append(edit.module)
        else:
            kept.append((edit, may_drop and edit.module))
    return [edit for edit, module in kept if not (module and any(module is x for x in spoiled))]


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
