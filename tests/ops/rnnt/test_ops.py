"""The batchrules::rnnt_* ops under tracers and compilers."""

import io

import pytest
import torch
from rnnt_reference import close, ragged_batch, randn, reference, with_gradient
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from batchrules import RNNTLoss, rnnt_loss

ops = torch.ops.batchrules
NAMES = [f"rnnt_loss{part}" for part in ("", "_backward", "_jvp", "_hvp")]
per_sample = vmap(grad(lambda x, y, frames, length: rnnt_loss(x, y, frames, length)))


def arguments_of(name, requires_grad=False):
    leaf = lambda *shape: randn(*shape).requires_grad_(requires_grad)
    logits, *rest = ragged_batch(3, 5, 3, 6)
    # A derivative in the logits of a Hessian-vector product would be the third.
    problem = logits.requires_grad_(requires_grad and "hvp" not in name), *rest, -1, 0.5, True
    lattice = ops.rnnt_loss(*problem)[1]
    own = {
        "rnnt_loss_backward": (leaf(3), lattice),
        "rnnt_loss_jvp": (leaf(*logits.shape), lattice),
        "rnnt_loss_hvp": (leaf(3), leaf(*logits.shape), lattice, True),
    }
    return (*own.get(name, ()), *problem)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(either_route, name):
    op = getattr(ops, name).default
    assert set(torch.library.opcheck(op, arguments_of(name, True)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_the_out_variant_fills_its_outs(name):
    op, arguments = getattr(ops, name), arguments_of(name)
    outs = {"out0": randn(0), "out1": randn(0)} if name == "rnnt_loss" else {"out": randn(0)}
    op(*arguments, **outs)
    expected = op(*arguments)
    close(tuple(outs.values()), expected if name == "rnnt_loss" else (expected,), 0)


@pytest.mark.parametrize(("position", "name"), list(enumerate(["grad", "direction", "lattice"])))
def test_an_operand_of_the_wrong_shape_is_refused(position, name):
    arguments = list(arguments_of("rnnt_loss_hvp"))
    arguments[position] = arguments[position][:-1]
    with pytest.raises(RuntimeError, match=f"{name} must be"):
        ops.rnnt_loss_hvp(*arguments)


def test_a_lattice_may_have_any_strides():
    weights, lattice, *problem = arguments_of("rnnt_loss_backward")
    got = ops.rnnt_loss_backward(weights, lattice.mT.contiguous().mT, *problem)
    close(got, ops.rnnt_loss_backward(weights, lattice, *problem), 0)


def test_a_symbolic_graph_takes_new_sizes():
    graph = make_fx(functionalize(per_sample), tracing_mode="symbolic")(*ragged_batch(2, 5, 3, 6))
    batch = ragged_batch(5, 3, 4, 7)
    close(graph(*batch), with_gradient(reference, *batch)[1])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_needs_no_retrace_for_new_lengths(dynamic):
    torch.compiler.reset()
    backend = "aot_eager" if dynamic else "inductor"
    compiled = torch.compile(per_sample, fullgraph=True, dynamic=dynamic, backend=backend)
    compiled(*ragged_batch(2, 5, 3, 6))
    batch = ragged_batch(5, 3, 4, 7) if dynamic else ragged_batch(2, 5, 3, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        close(compiled(*batch), with_gradient(reference, *batch)[1])


def test_compile_of_plain_training_and_of_second_order():
    torch.compiler.reset()
    logits, *rest = batch = ragged_batch(3, 4, 2, 5)
    compiled = torch.compile(RNNTLoss(clamp=0.3), fullgraph=True, backend="aot_eager")
    close(with_gradient(compiled, *batch), with_gradient(rnnt_loss, *batch, clamp=0.3))
    product = lambda x, v: jvp(grad(lambda x: rnnt_loss(x, *rest)), (x,), (v,))[1]
    v = randn(*logits.shape)
    close(
        torch.compile(product, fullgraph=True, backend="aot_eager")(logits, v), product(logits, v)
    )


def test_an_exported_program_saves_loads_and_takes_new_sizes():
    example = ragged_batch(2, 5, 3, 6)
    shapes = [dict.fromkeys(range(t.dim()), torch.export.Dim.DYNAMIC) for t in example]
    program = torch.export.export(RNNTLoss(reduction="none"), example, dynamic_shapes=shapes)
    batch = ragged_batch(5, 3, 4, 7)
    for form in (program, program.run_decompositions()):
        file = io.BytesIO()
        torch.export.save(form, file)
        loaded = torch.export.load(file).module()
        close(with_gradient(loaded, *batch), with_gradient(reference, *batch))
