"""CTC from logits, against stock's two steps in float64 and against enumeration."""

import io
import itertools
import math
import os
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import RAGGED, close, enumerated_batch, ragged_batch, randn
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from version_marks import needs_torchscript

import batchrules
from batchrules._ops.ctc import logits as other_devices
from batchrules._ops.sequence import backends

MODES = [jacrev, jacfwd]
PARTS = "", "_occupancy", "_forward", "_backward", "_jvp", "_hvp"
BLOCKS = int(os.environ.get("BATCHRULES_FUZZ_BLOCKS", 4))
named = lambda modes: "-".join(mode.__name__ for mode in modes)


@pytest.fixture(params=["cpu kernel", "torch ops"])
def route(request):
    if request.param == "cpu kernel":
        yield
        return
    request.getfixturevalue("native_route")
    library = backends.register("CPU", other_devices.KERNELS)
    yield
    library._destroy()


def fused(logits, *args, reduction="none", **options):
    return batchrules.ctc_loss(
        logits, *args, reduction=reduction, fused_log_softmax=True, **options
    )


def ours(logits, *args, weights=None, **options):
    losses, pullback = vjp(lambda x: fused(x, *args, **options), logits)
    return losses, pullback(torch.ones_like(losses) if weights is None else weights.to(losses))[0]


def stock(logits, *args, weights=None, reduction="none", **options):
    """The losses and the gradient of their weighted sum."""
    logits = logits.detach().double().requires_grad_()
    with batchrules.disabled():
        losses = F.ctc_loss(logits.log_softmax(-1), *args, reduction=reduction, **options)
        weights = torch.ones_like(losses) if weights is None else weights
        return losses.detach(), torch.autograd.grad(losses, logits, weights)[0]


def doubles(tensors):
    return tuple(tensor.double().cpu() for tensor in tensors)


def batch(classes, count=4, frames=17, width=3, **options):
    log_probs, *rest = ragged_batch(count, frames, width, classes, **options)
    return 3 * torch.randn_like(log_probs) + 5, *rest


def padding(logits, input_lengths):
    return (torch.arange(len(logits))[:, None] >= input_lengths)[..., None]


# With a target of 3 labels, these reach the three layouts: a slot for each class; whole rows of
# log-probabilities; and the labels' columns alone. With 16 frames or fewer the first two are short.
each_layout = pytest.mark.parametrize("classes", [3, 7, 70])


@pytest.mark.usefixtures("route")
class TestOnEitherRoute:
    @each_layout
    @pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
    def test_the_loss_and_gradient_are_those_of_the_two_steps(self, classes, reduction):
        problem, options = batch(classes, blank=2), {"blank": 2, "reduction": reduction}
        expected = stock(*problem, **options)
        close(ours(*problem, **options), expected)
        close(fused(*problem, **options), expected[0])

    @pytest.mark.parametrize("modes", [*zip(MODES), *itertools.product(MODES, repeat=2)], ids=named)
    @each_layout
    def test_first_and_second_order_in_any_modes(self, modes, classes):
        def derivative(f):
            for mode in modes:
                f = mode(f)
            return f(torch.zeros(3, dtype=torch.float64))

        origin, axes = randn(5, 4, classes), randn(5, 4, classes, 3)
        at = lambda point: origin + (axes * point).sum(-1)
        got = derivative(lambda point: fused(at(point), *RAGGED).sin())
        torch._C._functorch._set_vmap_fallback_enabled(True)  # the reference may loop
        with batchrules.disabled():
            reference = lambda point: enumerated_batch(at(point).log_softmax(-1)[..., :3]).sin()
            close(got, derivative(reference))

    @each_layout
    def test_padded_frames_may_hold_anything_at_every_order(self, classes):
        logits, *rest = batch(classes)
        direction, padded = torch.randn_like(logits), padding(logits, rest[1])
        loss = lambda x: fused(x, *rest).square().sum()

        def results(x, v):
            slope = lambda x: jvp(loss, (x,), (v,))[1]
            return *jvp(grad(loss), (x,), (v,)), *jvp(slope, (x,), (v,)), loss(x)

        expected = results(logits, direction)
        assert padded.any() and not expected[0].masked_select(padded).any()
        for value in (math.nan, math.inf, -math.inf):
            close(results(*(x.masked_fill(padded, value) for x in (logits, direction))), expected)

    @each_layout
    def test_a_class_of_minus_infinity_is_one_of_no_probability(self, classes):
        logits, *rest = batch(classes + 1)
        rest[0] = rest[0].clamp(max=classes - 1)
        logits[..., -1] = -math.inf
        direction = torch.randn_like(logits)
        product = lambda x, v: jvp(grad(lambda x: fused(x, *rest).sum()), (x,), (v,))
        got = product(logits, direction)
        close(got[0][..., :-1], stock(logits[..., :-1], *rest)[1])
        close(got[1][..., :-1], product(logits[..., :-1], direction[..., :-1])[1])
        assert not torch.stack(got)[..., -1].any()

    @each_layout
    @pytest.mark.parametrize("value", [math.nan, math.inf])
    def test_a_bad_logit_of_any_class_spoils_its_utterance_alone(self, classes, value):
        logits, *rest = batch(classes)
        expected = stock(logits, *rest)
        logits[1, 0, -1] = value
        losses, gradient = ours(logits, *rest)
        assert losses[0].isnan() and gradient[:, 0].isnan().all()
        close((losses[1:], gradient[:, 1:]), (expected[0][1:], expected[1][:, 1:]))

    @each_layout
    @pytest.mark.parametrize("zero_infinity", [False, True])
    def test_an_impossible_alignment_is_as_in_stock(self, classes, zero_infinity):
        problem = randn(5, 2, classes), torch.tensor([[1, 1, 1], [1, 2, 1]]), [4, 5], [3, 3]
        losses, gradient = ours(*problem, zero_infinity=zero_infinity)
        assert losses[0] == (0 if zero_infinity else math.inf)
        close((losses, gradient), stock(*problem, zero_infinity=zero_infinity))

    @each_layout
    @pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    def test_any_dtype_and_strides_are_computed_in_float32(self, classes, order, dtype):
        values, *rest = batch(classes)
        logits = torch.empty_permuted(values.shape, order, dtype=dtype).copy_(values)
        losses, gradient = ours(logits, *rest)
        expected = stock(logits, *rest)
        assert_close(losses, expected[0].float(), atol=1e-5, rtol=1e-5)
        assert_close(gradient, expected[1].to(dtype), atol=1e-5, rtol=torch.finfo(dtype).eps)

    @pytest.mark.parametrize("classes", [3, 20])
    @pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
    def test_many_short_utterances_are_as_in_stock(self, classes, order, dtype):
        values, *rest = batch(classes, count=3000, frames=4, width=2)
        logits = torch.empty_permuted(values.shape, order, dtype=dtype).copy_(values)
        expected = stock(logits, *rest, zero_infinity=True)
        logits.masked_fill_(padding(logits, rest[1]), math.nan)
        losses, gradient = ours(logits, *rest, zero_infinity=True)
        assert gradient.stride() == logits.stride()
        assert_close(losses.double(), expected[0], atol=1e-5, rtol=1e-5)
        assert_close(gradient, expected[1].to(dtype), atol=1e-5, rtol=torch.finfo(dtype).eps)

    def test_batch_first_logits_get_a_batch_first_gradient(self):
        logits, *rest = batch(7)
        gradient = ours(logits.transpose(0, 1).contiguous().transpose(0, 1), *rest)[1]
        assert gradient.transpose(0, 1).is_contiguous()

    @pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=2)), ids=named)
    def test_second_order_in_half_precision_is_near_float64(self, modes):
        second = modes[0](modes[1](lambda x: fused(x, torch.tensor([1, 2]), 4, 2).sqrt()))
        x = randn(4, 3).half()
        close(second(x).double(), second(x.double()), 2e-3)

    @each_layout
    @pytest.mark.parametrize("in_dims", [(1, 0, 0, 0), (None, 0, 0, 0), (1, None, None, None)])
    def test_vmap_inside_or_outside_grad_matches_a_loop(self, classes, in_dims):
        problem = batch(classes)
        problem = [
            x.select(int(i == 0), 0) if dim is None else x
            for i, (x, dim) in enumerate(zip(problem, in_dims, strict=True))
        ]
        rows = []
        for n in range(4):
            x, y, *lengths = (
                x if dim is None else x.select(dim, n)
                for x, dim in zip(problem, in_dims, strict=True)
            )
            rows.append(stock(x[:, None], y[None], *(t[None] for t in lengths))[1][:, 0])
        expected, weights = torch.stack(rows), randn(4)
        close(vmap(grad(fused), in_dims)(*problem), expected)
        weighted = (expected * weights[:, None, None]).transpose(0, 1)
        total = grad(lambda x: vmap(fused, in_dims)(x, *problem[1:]) @ weights)(problem[0])
        close(total, weighted.sum(1) if in_dims[0] is None else weighted)

    @pytest.mark.parametrize("classes", [3, 7, 300])
    @pytest.mark.parametrize("swap", [False, True])
    def test_nested_vmaps_score_every_target_against_all_logits(self, classes, swap):
        logits, *rest = batch(classes)
        logits, direction = logits[:, :3], randn(17, 3, classes)

        def results(loss):
            levels = [(None, 0, 0, 0), (1, None, None, None)][:: -1 if swap else 1]
            total = lambda x: vmap(vmap(loss, levels[0]), levels[1])(x, *rest).sin().sum()
            slope = jvp(total, (logits,), (direction,))
            return *slope, *jvp(grad(total), (logits,), (direction,))

        two_steps = lambda x, *rest: batchrules.ctc_loss(x.log_softmax(-1), *rest, reduction="none")
        close(results(fused), results(two_steps))

    @pytest.mark.parametrize("frames", [0, 3])
    @pytest.mark.parametrize("count", [0, 2])
    def test_no_frames_and_no_utterances(self, frames, count):
        zeros = torch.zeros(count, dtype=torch.long)
        loss = lambda x: fused(x, torch.ones(count, 2), zeros, zeros).sum()
        x = randn(frames, count, 30)
        close((loss(x), *jvp(grad(loss), (x,), (x,))), (x.sum() * 0, x * 0, x * 0))

    def test_bad_input_is_named(self):
        logits, targets, *lengths = batch(70)
        with pytest.raises(NotImplementedError, match="log_probs must be float32"):
            fused(logits.long(), targets, *lengths)
        with pytest.raises(RuntimeError, match=r"log_probs must have shape \(T, N, C\)"):
            fused(logits[0, 0], targets, *lengths)
        targets[0, 1] = 70
        with pytest.raises(RuntimeError, match=r"targets\[1\] of example 0 is 70"):
            fused(logits, targets, *lengths)

    @pytest.mark.parametrize("part", PARTS)
    def test_opcheck(self, part):
        ops = torch.ops.batchrules
        leaf = lambda *shape: torch.randn(*shape).requires_grad_()
        logits = torch.randn(4, 5, 3).bfloat16().transpose(0, 1).requires_grad_(part != "_hvp")
        direction = torch.randn(5, 4, 3).bfloat16().requires_grad_()
        problem = (logits, *RAGGED, 0, 0, False, 0)
        occupancy = ops.ctc_logits_loss_occupancy(*problem)
        operands = {
            "_forward": (occupancy,),
            "_backward": (leaf(4), occupancy),
            "_jvp": (direction, occupancy),
            "_hvp": (leaf(4), direction, occupancy),
        }
        op, arguments = getattr(ops, f"ctc_logits_loss{part}"), (*operands.get(part, ()), *problem)
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        report = torch.library.opcheck(op.default, arguments, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}
        with torch.no_grad():
            expected = op(*arguments)
            close(op(*arguments, out=expected.new_empty(0)), expected, tolerance=0)


def test_gradcheck_with_batched_gradients():
    f = lambda x: batchrules.CTCLoss(fused_log_softmax=True)(x, *RAGGED)
    x = randn(5, 4, 3).requires_grad_()
    assert torch.autograd.gradcheck(
        f, x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(f, x, check_fwd_over_rev=True, check_batched_grad=True)


def test_an_absurd_number_of_logits_is_refused_at_once():
    logits = torch.zeros(()).expand(10**6, 10**6)
    with pytest.raises(RuntimeError, match=r"log_probs has 1e\+12 logits .* past the limit"):
        fused(logits, torch.tensor([1]), 10**6, 1)


def test_a_third_derivative_is_refused():
    with pytest.raises(NotImplementedError, match="ctc_loss: the third derivative"):
        jacrev(jacfwd(jacrev(lambda x: fused(x, torch.tensor([1]), [2], [1]))))(randn(2, 2))


@pytest.mark.vector_kernel
@pytest.mark.parametrize(("frames", "width", "classes"), [(150, 20, 5000), (2000, 300, 29)])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (20, 0), (1, 1e6)])
def test_float32_is_within_1e_5_of_float64(frames, width, classes, scale, offset):
    logits, *rest = ragged_batch(2, frames, width, classes, dtype=torch.float32)
    logits = scale * torch.randn_like(logits) + offset
    close(doubles(ours(logits, *rest)), stock(logits, *rest), 1e-5)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    problem = batch(3000, count=3, frames=50, dtype=torch.float32)
    expected = ours(*problem)
    torch.set_num_threads(3)
    try:
        close(ours(*problem), expected, tolerance=0)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.vector_kernel
@pytest.mark.parametrize("block", range(BLOCKS))
def test_random_calls_match_stock_and_differences_of_its_gradient(block):
    rng = random.Random(block)
    torch.manual_seed(block)
    size = lambda most: rng.choice([rng.randint(1, 5), rng.randint(1, most)])
    for _ in range(40):
        count, frames, width, classes = size(24), size(90), size(30) - 1, size(400) + 1
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        shared, blank = rng.random() < 0.25, rng.randrange(classes)
        shape = frames, 1 if shared else count, classes
        logits = torch.empty_permuted(shape, rng.sample(range(3), 3), dtype=dtype).normal_(4, 3)
        direction = torch.randn_like(logits)
        labels = torch.randint(min(classes - 1, size(400)), (count, width))
        lengths = torch.randint(frames + 1, (count,)), torch.randint(width + 1, (count,))
        rest, weights = (labels + (labels >= blank), *lengths), randn(count) / count
        options = {"blank": blank, "zero_infinity": True}

        def reference(step):
            x = (logits.double() + step * direction.double()).expand(-1, count, -1)  # noqa: B023
            losses, gradient = stock(x, *rest, weights=weights, **options)  # noqa: B023
            return losses @ weights, gradient.sum_to_size(shape)  # noqa: B023

        def loss(x, shared=shared, rest=rest, weights=weights, options=options):
            each = vmap(fused, (None if shared else 1, 0, 0, 0))
            return each(x[:, 0] if shared else x, *rest, **options).double() @ weights

        value, gradient = reference(0)
        product = (reference(1e-5)[1] - reference(-1e-5)[1]) / 2e-5
        longest = lengths[0].max() if shared else lengths[0]
        spoilt = logits.clone().masked_fill_(padding(logits, longest), math.nan)
        slope = (gradient * direction).sum()
        close(jvp(loss, (spoilt,), (direction,)), (value, slope), 1e-4)
        got = doubles(jvp(grad(loss), (spoilt,), (direction,)))
        assert_close(got, (gradient, product), atol=1e-5, rtol=torch.finfo(dtype).eps)


def per_sample_loss(logits, *rest):
    return fused(logits, *rest, reduction="sum")


@pytest.mark.slow
def test_compile_takes_new_sizes_and_lengths():
    torch.compiler.reset()
    per_sample = vmap(grad(per_sample_loss), (1, 0, 0, 0), 1)
    compiled = torch.compile(per_sample, fullgraph=True, dynamic=True)
    compiled(*batch(70))
    problem = batch(50, count=7, frames=12, width=5)
    with torch.compiler.set_stance("fail_on_recompile"):
        close(compiled(*problem), stock(*problem)[1])


class BatchFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = batchrules.CTCLoss(reduction="sum", fused_log_softmax=True)

    def forward(self, logits, targets, input_lengths, target_lengths):
        return self.loss(logits.transpose(0, 1), targets, input_lengths, target_lengths)


def exported(module, example):
    any_size = torch.export.Dim.DYNAMIC
    shapes = {0: any_size, 1: any_size}, {0: any_size, 1: any_size}, {0: any_size}, {0: any_size}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), file)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    "convert",
    [
        lambda module, _: torch.compile(module, fullgraph=True),
        pytest.param(lambda module, _: torch.jit.script(module), marks=needs_torchscript),
        lambda module, _: torch.fx.symbolic_trace(module),
        lambda module, _: pickle.loads(pickle.dumps(module)),
        exported,
    ],
    ids=["compile", "script", "fx", "pickle", "export"],
)
def test_the_module_trains_after(convert):
    torch.compiler.reset()
    logits, *rest = batch(70)
    module = convert(BatchFirst(), (logits.transpose(0, 1).contiguous(), *rest))
    logits, *rest = batch(70, count=5, frames=12, width=4)
    leaf = logits.transpose(0, 1).contiguous().requires_grad_()
    loss = module(leaf, *rest)
    loss.backward()
    close((loss.detach(), leaf.grad.transpose(0, 1)), stock(logits, *rest, reduction="sum"))


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_a_pickle_from_before_the_option_takes_log_probs(scripted):
    module = batchrules.CTCLoss(reduction="none")
    del module.__dict__["fused_log_softmax"]
    module, x = pickle.loads(pickle.dumps(module)), randn(5, 4, 3)
    form = torch.jit.script(module) if scripted else module
    close(form(x, *RAGGED), enumerated_batch(x))


def test_clipped_grad_stays_batched_and_matches_a_loop():
    _, *rest = batch(70)
    weight, features = randn(70, 6), randn(4, 17, 6)
    loss = lambda params, x, *rest: per_sample_loss(F.linear(x, params["weight"]), *rest)
    with batchrules.audit(strict=True):
        got = batchrules.clipped_grad(loss, max_norm=1.0)({"weight": weight}, features, *rest)
    each = stock(F.linear(features, weight).transpose(0, 1), *rest)[1]
    each = torch.einsum("tnc,ntd->ncd", each, features)
    close(got.grads["weight"], (each / each.norm(dim=(1, 2), keepdim=True).clamp(min=1)).sum(0))


def test_targets_that_a_mask_selects_stay_in_one_batch():
    logits, targets, input_lengths, target_lengths = batch(70)
    target_lengths[1] = 1
    targets = targets.where(torch.arange(3) < target_lengths[:, None], -100)

    def loss(x, y, frames):
        return fused(x[:, None], y[y >= 0], frames[None], (y >= 0).sum()[None])[0]

    calls = []
    got = batchrules.vmap(lambda *a: calls.append(1) or loss(*a), (1, 0, 0))(
        logits, targets, input_lengths
    )
    assert len(calls) == 1
    close(got, stock(logits, targets, input_lengths, target_lengths)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [3, 300])
def test_a_device_matches_float64_under_transforms_and_autocast(device, dtype, classes):
    logits, *rest = batch(classes, count=5, frames=20, width=4)
    logits, direction = logits.to(dtype), torch.randn_like(logits).to(dtype)
    losses, gradient = stock(logits, *rest)
    ahead, behind = (stock(logits.double() + h * direction.double(), *rest) for h in (1e-5, -1e-5))
    logits = logits.masked_fill(padding(logits, rest[1]), math.nan)
    logits, direction, *rest = (tensor.to(device) for tensor in (logits, direction, *rest))
    total = lambda x: fused(x, *rest).sum()
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        got = fused(logits, *rest), jvp(total, (logits,), (direction,))[1]
        gradients = (
            vmap(grad(per_sample_loss), (1, 0, 0, 0), 1)(logits, *rest),
            *jvp(grad(total), (logits,), (direction,)),
        )
    assert {x.dtype for x in got} == {torch.float32} and {x.dtype for x in gradients} == {dtype}
    close(doubles(got), (losses, (gradient * direction.cpu()).sum()), 1e-3)
    expected = gradient, gradient, (ahead[1] - behind[1]) / 2e-5
    assert_close(doubles(gradients), expected, atol=2e-4, rtol=torch.finfo(dtype).eps)
