"""When torch's own CTC ops reach ours, and how much work they then do."""

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import INPUT_LENGTHS, RAGGED, TARGET_LENGTHS, TARGETS, close, randn, stock
from torch.func import grad, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from version_marks import needs_torchscript

import batchrules

aten = torch.ops.aten
ONE_GRADIENT = [f"batchrules::ctc_loss_{part}" for part in ("occupancy", "forward", "backward")]
LENGTHS = {"tensors": RAGGED[1:], "lists": [t.tolist() for t in RAGGED[1:]]}
with_either_lengths = pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)


class Trace(TorchDispatchMode):
    """The CTC ops that reach a backend, and the largest storage that any op returns."""

    def __init__(self):
        super().__init__()
        self.ops, self.most_bytes = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "ctc" in op.name():
            self.ops.append(op.name())
        if isinstance(result, torch.Tensor):
            self.most_bytes = max(self.most_bytes, result.untyped_storage().nbytes())
        return result


def eager_step(x, lengths=RAGGED[1:]):
    x = x.detach().requires_grad_()
    loss = F.ctc_loss(x, TARGETS, *lengths, reduction="none")
    return loss, torch.autograd.grad(loss.sum(), x)[0]


def test_eager_code_keeps_stocks_bits():
    x = torch.randn(5, 4, 3)
    with batchrules.disabled():
        expected = eager_step(x)
    with Trace() as trace:
        close(eager_step(x), expected, tolerance=0)
    assert all(op.startswith("aten::") for op in trace.ops)


@with_either_lengths
def test_eager_opt_in_runs_our_kernel_with_stocks_gradient(lengths):
    x = randn(5, 4, 3)
    batchrules.enable(eager=True)
    with Trace() as trace:
        got = eager_step(x, lengths)
    assert trace.ops == ONE_GRADIENT
    close(got, stock(x, *RAGGED))
    with torch.inference_mode(), pytest.raises(RuntimeError, match=r"targets\[0\] of example 0"):
        F.ctc_loss(x.clone(), TARGETS - 9, *lengths)

    batchrules.enable()
    with Trace() as trace:
        eager_step(x, lengths)
    assert all(op.startswith("aten::") for op in trace.ops)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_as_on_stock_lengths_and_int32_targets_are_not_needed_after_the_call(mapped, inference):
    batchrules.enable(eager=not mapped)
    x = randn(5, 4, 3).requires_grad_()
    with torch.inference_mode(inference):
        rest = TARGETS.int(), INPUT_LENGTHS.clone(), TARGET_LENGTHS.clone()
    loss = (vmap(F.ctc_loss, (1, 0, 0, 0)) if mapped else F.ctc_loss)(x, *rest, reduction="none")
    with torch.inference_mode(inference):
        for tensor in rest:
            tensor.zero_()
    loss.sum().backward()
    close(x.grad, stock(x, *RAGGED)[1])


def test_as_on_stock_int32_targets_may_be_refilled_under_grad():
    def f(x):
        targets = TARGETS.int()
        loss = F.ctc_loss(x, targets, INPUT_LENGTHS, TARGET_LENGTHS, reduction="sum")
        targets.zero_()
        return loss

    x = randn(5, 4, 3)
    close(torch.func.grad(f)(x), stock(x, *RAGGED)[1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@needs_torchscript
def test_our_module_scripts(reduction):
    x, module = randn(5, 4, 3), batchrules.CTCLoss(reduction=reduction)
    close(torch.jit.script(module)(x, *RAGGED), module(x, *RAGGED))


def test_our_loss_puts_lists_of_lengths_beside_the_scores():
    x = randn(5, 4, 3)
    with torch.device("meta"):
        got = batchrules.ctc_loss(x, TARGETS, *LENGTHS["lists"], reduction="none")
    close(got, stock(x, *RAGGED)[0])


def test_our_module_can_be_traced_symbolically():
    x = randn(5, 4, 3)
    graph = torch.fx.symbolic_trace(batchrules.CTCLoss(reduction="none"))
    close(graph(x, *RAGGED), stock(x, *RAGGED)[0])


def test_our_loss_works_with_the_rules_off():
    run = vmap(grad(batchrules.ctc_loss), (1, 0, 0, 0))
    x = randn(5, 4, 3)
    expected = run(x, *RAGGED)
    with batchrules.disabled():
        close(run(x, *RAGGED), expected, tolerance=0)


def test_our_loss_takes_a_tuple_of_batched_lengths():
    x = randn(5, 4, 3)
    loss = lambda x, y, frames, n: batchrules.ctc_loss(x, y, (frames,), (n,), reduction="sum")
    close(vmap(loss, (1, 0, 0, 0))(x, *RAGGED), stock(x, *RAGGED)[0])


def test_a_jacobian_runs_the_recursion_once():
    with Trace() as trace:
        jacrev(lambda x: F.ctc_loss(x, *RAGGED, reduction="none"))(randn(5, 4, 3))
    assert trace.ops == ONE_GRADIENT


def test_a_call_without_a_gradient_skips_the_backward_recursion():
    x = randn(5, 4, 3)
    with Trace() as trace:
        vmap(F.ctc_loss, (1, 0, 0, 0))(x, *RAGGED)
        with torch.no_grad():
            batchrules.ctc_loss(x.requires_grad_(), *RAGGED)
    assert trace.ops == ["batchrules::ctc_loss"] * 2


def test_rescoring_never_copies_log_probs_for_each_hypothesis():
    x, hypotheses = randn(20, 500).requires_grad_(), torch.randint(1, 500, (30, 4))
    with Trace() as trace:
        vmap(lambda y: F.ctc_loss(x, y, [20], [4]))(hypotheses).sum().backward()
    assert trace.most_bytes == x.nbytes


@with_either_lengths
@pytest.mark.parametrize("older_vmap", [False, True])
def test_a_batched_backward_of_stocks_forward_does_not_loop(lengths, older_vmap):
    x, weights = randn(5, 4, 3).requires_grad_(), randn(6, 4)
    loss = F.ctc_loss(x, TARGETS, *lengths, reduction="none")
    pull = lambda w, **options: torch.autograd.grad(loss, x, w, retain_graph=True, **options)[0]
    with batchrules.audit() as report:
        got = pull(weights, is_grads_batched=True) if older_vmap else vmap(pull)(weights)
    assert not report.fallbacks
    close(got, torch.stack([pull(w) for w in weights]))


@with_either_lengths
@pytest.mark.parametrize("count", [0, 3])
def test_the_native_op_gives_stocks_loss_and_table(lengths, count):
    x, targets = randn(count, 5, 4, 3), torch.randint(1, 3, (count, 4, 4))
    loss, log_alpha = vmap(lambda x, y: aten._ctc_loss(x, y, *lengths))(x, targets)
    assert loss.shape == (count, 4)
    for i in range(count):
        expected_loss, expected = aten._ctc_loss(x[i], targets[i], *lengths)
        close(loss[i], expected_loss)
        for n, (frames, length) in enumerate(zip(INPUT_LENGTHS, TARGET_LENGTHS, strict=True)):
            written = n, slice(frames), slice(2 * length + 1)
            close(log_alpha[i][written], expected[written])


def test_per_sample_gradients_of_the_native_op_with_ragged_lengths():
    x = randn(5, 4, 3)
    loss = lambda x, y, frames, n: aten._ctc_loss(x[:, None], y[None], frames[None], n[None])[
        0
    ].sum()
    run = vmap(grad(loss), (1, 0, 0, 0), out_dims=1)
    close(run(x, *RAGGED), stock(x, *RAGGED)[1])
    with pytest.raises(RuntimeError, match=r"targets\[0\] of example 0 is 4"):
        run(x, TARGETS + 3, *RAGGED[1:])
