"""Describes an op's chain for `python -m batchrules explain OP`."""

import difflib
from collections.abc import Iterator

from batchrules._core import registry, schemas
from batchrules._core.chains import Link
from batchrules._core.plumbing import Taken


def ops_named(name: str) -> list[str]:
    """Lists the overloads that a name may mean, however it is spelt. Raises if there is none."""
    short = name.strip().removeprefix("torch.ops.").removeprefix("torch.")
    known = schemas.all_names()
    namespace, dot, rest = short.partition(".")
    if "::" not in short:
        is_namespace = dot and any(op.startswith(f"{namespace}::") for op in known)
        short = f"{namespace}::{rest}" if is_namespace else f"aten::{short}"
    if short.endswith(".default"):
        found = [op for op in known if op == short.removesuffix(".default")]
    else:
        found = sorted(op for op in known if op == short or op.startswith(f"{short}."))
    if found:
        return found
    close = difflib.get_close_matches(short, known, cutoff=0.8)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ValueError(f"there is no op {name!r}.{hint}")


def explain(name: str) -> str:
    """Describes the overloads of a name that have a rule of ours, or all of them if none has."""
    ops = ops_named(name)
    return "\n\n".join(map(_describe, [op for op in ops if registry.chain(op)] or ops))


def _describe(op: str) -> str:
    rows = []
    for link in registry.chain(op):
        rows.append(f"  {link.stage.name.lower():14}{link.family:18}{link.language:8}{link.file}")
        rows += [f"{'':16}only if {condition}" for condition in _conditions(link)]
    with registry.disabled():
        return "\n".join([op, *rows, f"  {'stock':14}{_what_stock_does(op)}"])


def _conditions(link: Link) -> Iterator[str]:
    """Yields the conditions that a call must meet to reach the link."""
    gate = link.gate
    if gate.taken:
        kinds = " or ".join(str(kind.name).lower() for kind in Taken(gate.taken))
        yield f"a derivative is taken: {kinds}"
    if gate.vmapped:
        yield "a vmap is active"
    if gate.any_of and (op := schemas.find(link.op)):
        names = [x for i, x in enumerate(schemas.argument_names(op)) if gate.any_of >> i & 1]
        yield f"{' or '.join(names)} is batched or set"
    if gate.min_elements:
        yield f"a tensor has {gate.min_elements} elements in the batch"
    if gate.stock_fails:
        yield f"{gate.stock_fails.decode()}() in csrc/rules/call_tests.cpp holds"


def _what_stock_does(op: str) -> str:
    if op.startswith("batchrules::"):
        return "nothing: the op is ours"
    if schemas.has_kernel(op, "FuncTorchBatched") or schemas.has_kernel(op, "FuncTorchVmapMode"):
        under_vmap = "has a batch rule"
    elif schemas.has_kernel(op, "FuncTorchBatchedDecomposition"):
        return "takes it apart into other ops"
    else:
        under_vmap = "has no batch rule"
    return under_vmap + "; grad and jvp take it apart into other ops" * schemas.is_composite(op)
