"""The batchrules::ctc_* ops under tracers and compilers."""

import io

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import RAGGED, close, ragged_batch, randn, stock
from torch.func import functionalize, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import batchrules

ops = torch.ops.batchrules
NAMES = [f"ctc_loss{part}" for part in ("", "_occupancy", "_forward", "_backward", "_jvp", "_hvp")]


def arguments_of(name, requires_grad=False):
    leaf = lambda *shape: randn(*shape).requires_grad_(requires_grad)
    # A derivative in the scores of a Hessian-vector product would be the third.
    scores = randn(5, 4, 3) if name == "ctc_loss_hvp" else leaf(5, 4, 3)
    problem = (scores, *RAGGED, 0, 0, False, True, 0)
    occupancy = ops.ctc_loss_occupancy(*problem)
    operands = {
        "ctc_loss_forward": (occupancy,),
        "ctc_loss_backward": (leaf(4), occupancy),
        "ctc_loss_jvp": (leaf(5, 4, 3), occupancy),
        "ctc_loss_hvp": (leaf(4), leaf(5, 4, 3), occupancy),
    }
    return (*operands.get(name, ()), *problem)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    op = getattr(ops, name).default
    assert set(torch.library.opcheck(op, arguments_of(name, True)).values()) == {"SUCCESS"}
    arguments = arguments_of(name)
    report = torch.library.opcheck(getattr(ops, name).out, arguments, {"out": op(*arguments)})
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_the_out_variant_fills_any_out(name):
    op, arguments = getattr(ops, name), arguments_of(name)
    expected = op(*arguments)
    for out in (randn(0), randn(*expected.shape), randn(*expected.shape, 2)[..., 0]):
        op(*arguments, out=out)
        close(out, expected, tolerance=0)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_an_operand_of_the_wrong_shape_is_refused(position):
    arguments = list(arguments_of("ctc_loss_hvp"))
    arguments[position] = arguments[position][:-1]
    with pytest.raises(RuntimeError, match=["grad", "direction", "occupancy"][position]):
        ops.ctc_loss_hvp(*arguments)


def example_loss(logits, targets, input_length):
    """Its target length is made inside the function."""
    return F.ctc_loss(logits.log_softmax(-1), targets, input_length, (targets >= 0).sum())


per_sample = vmap(grad(example_loss))


def examples(count=4, frames=9, width=3):
    log_probs, targets, input_lengths, target_lengths = ragged_batch(count, frames, width, 6)
    targets = targets.where(torch.arange(width) < target_lengths[:, None], -100)
    return log_probs.transpose(0, 1).contiguous(), targets, input_lengths


def looped(logits, targets, input_lengths):
    rows = []
    for x, y, frames in zip(logits, targets, input_lengths, strict=True):
        gradient = stock(x, y[y >= 0], frames, (y >= 0).sum(), reduction="mean")[1]
        rows.append(gradient - x.exp() * gradient.sum(1, keepdim=True))  # through log_softmax
    return torch.stack(rows)


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_functionalize(remove):
    batch = examples()
    close(functionalize(per_sample, remove=remove)(*batch), looped(*batch))
    close(vmap(grad(functionalize(example_loss, remove=remove)))(*batch), looped(*batch))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_make_fx_graph_takes_new_lengths(mode):
    graph = make_fx(per_sample, tracing_mode=mode)(*examples())
    batch = examples(7, 12, 5) if mode == "symbolic" else examples()
    close(graph(*batch), looped(*batch))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_takes_lists_of_lengths(mode):
    lists = [t.tolist() for t in RAGGED[1:]]
    loss = lambda x, y: F.ctc_loss(x, y, *lists, reduction="sum")
    graph = make_fx(functionalize(grad(loss)), tracing_mode=mode)(randn(5, 4, 3), RAGGED[0])
    x = randn(5, 4, 3)
    close(graph(x, RAGGED[0]), stock(x, *RAGGED)[1])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_needs_no_retrace_for_new_lengths(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(per_sample, fullgraph=True, dynamic=dynamic)
    compiled(*examples())
    batch = examples(7, 12, 5) if dynamic else examples()
    with torch.compiler.set_stance("fail_on_recompile"):
        close(compiled(*batch), looped(*batch))


@pytest.mark.parametrize("loss", [F.ctc_loss, batchrules.ctc_loss])
def test_compile_of_plain_training_and_of_second_order(loss):
    batchrules.enable(eager=True)
    torch.compiler.reset()
    f = lambda x: loss(x.log_softmax(-1), *RAGGED)
    product = lambda x, v: jvp(grad(f), (x,), (v,))[1]
    x, v = randn(5, 4, 3), randn(5, 4, 3)
    close(torch.compile(product, fullgraph=True, backend="aot_eager")(x, v), product(x, v))
    torch.compile(f, fullgraph=True, backend="aot_eager")(x.requires_grad_()).backward()
    close(x.grad, grad(f)(x))


def test_compiling_second_order_of_what_requires_grad_says_to_detach_it():
    torch.compiler.reset()
    f = lambda x: F.ctc_loss(x, *RAGGED)
    product = lambda x, v: jvp(grad(f), (x,), (v,))[1]
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"(?s)third derivative.*detach"):
        compiled(randn(5, 4, 3).requires_grad_(), randn(5, 4, 3))


def test_per_sample_gradients_export_by_way_of_make_fx():
    # Export cannot trace torch.func.grad itself, whatever the function.
    file = io.BytesIO()
    torch.export.save(torch.export.export(make_fx(per_sample)(*examples()), examples()), file)
    batch = examples()
    close(torch.export.load(file).module()(*batch), looped(*batch))


class Scorer(torch.nn.Module):
    def __init__(self, loss, branch):
        super().__init__()
        self.loss, self.branch = loss, branch

    def forward(self, scores, targets, input_lengths):
        def score(scores):
            lengths = (targets >= 0).sum(1)
            return self.loss(
                scores.transpose(0, 1), targets, input_lengths, lengths, reduction="none"
            )

        if self.branch:
            return torch.cond(input_lengths.sum() > 0, score, lambda x: x.sum((1, 2)), (scores,))
        return score(scores)


@pytest.mark.parametrize("loss", [F.ctc_loss, batchrules.ctc_loss])
@pytest.mark.parametrize("branch", [False, True], ids=["plain", "cond"])
def test_an_exported_program_saves_loads_and_takes_new_sizes(loss, branch):
    batchrules.enable(eager=True)
    torch.compiler.reset()
    any_size = torch.export.Dim.DYNAMIC
    shapes = {0: any_size, 1: any_size}, {0: any_size, 1: any_size}, {0: any_size}
    program = torch.export.export(Scorer(loss, branch), examples(), dynamic_shapes=shapes)
    scores, targets, input_lengths = batch = examples(7, 20, 8)
    expected = stock(scores.transpose(0, 1), targets, input_lengths, (targets >= 0).sum(1))[0]
    for form in (program, program.run_decompositions()):
        file = io.BytesIO()
        torch.export.save(form, file)
        close(torch.export.load(file).module()(*batch), expected)
