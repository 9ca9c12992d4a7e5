"""Under vmap, derivatives, tracers and compilers."""

import io
import itertools

import pytest
import torch
from alignment_reference import assert_optimal, assert_same, ragged_batch
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import batchrules
from batchrules import forced_align
from batchrules.testing import assert_vmap_matches_loop


def full_batch(*batch):
    """Any of its rows of one tensor goes with any row of another."""
    log_probs = torch.randn(*batch, 9, 5, dtype=torch.float64)
    lengths = torch.randint(5, 10, batch), torch.randint(4, batch)
    return log_probs, torch.randint(1, 5, (*batch, 3)), *lengths


def total(*batch):
    return forced_align(*batch)[1].sum()


def on_the_path(log_probs, *rest):
    """1 at each entry that the path takes."""
    labels = forced_align(log_probs, *rest)[0]
    counted = torch.arange(labels.shape[-1]) < rest[1][..., None]
    return (torch.eye(log_probs.shape[-1])[labels] * counted[..., None]).to(log_probs.dtype)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_vmap_matches_a_loop_with_any_arguments_shared_and_any_batch_dim(either_route, batch):
    rows = full_batch(3, *batch)
    for dims in itertools.product([None, 0, -1], repeat=4):
        if dims != (None,) * 4:
            pairs = list(zip(rows, dims, strict=True))
            got = vmap(forced_align, dims)(
                *(x[0] if d is None else x.movedim(0, d) for x, d in pairs)
            )
            for i in range(3):
                expected = forced_align(*(x[0 if d is None else i] for x, d in pairs))
                assert_same([part[i] for part in got], expected)


def test_nested_vmaps_align_every_target_with_every_utterance(either_route):
    log_probs, targets, frames, lengths = full_batch(3)
    nested = vmap(vmap(forced_align, (None, 0, None, 0)), (0, None, 0, None))
    labels, scores = nested(log_probs, targets, frames, lengths)
    for i in range(3):
        one = log_probs[i].expand(3, -1, -1), targets, frames[i].expand(3), lengths
        assert_optimal((labels[i], scores[i]), *one)
    log_probs[1, 0, 0] = torch.nan
    with pytest.raises(RuntimeError, match=r"log_probs of example \(1, 0\) is nan"):
        nested(log_probs, targets, frames, lengths)


def test_vmap_takes_default_lengths_and_no_example_and_needs_no_rules(either_route):
    assert_vmap_matches_loop(forced_align, *full_batch(3)[:2])
    assert vmap(forced_align)(*full_batch(0))[0].shape == (0, 9)
    batch = ragged_batch(3, 9, 3, 5)
    with batchrules.disabled():
        assert_optimal(vmap(forced_align)(*batch), *batch)


def test_the_gradient_of_the_scores_marks_the_path_and_skips_padding(either_route):
    log_probs, *rest = batch = ragged_batch(4, 9, 3, 5)
    expected = on_the_path(*batch)
    assert_same(grad(total)(*batch), expected)
    assert_same(vmap(grad(total))(*batch), expected)
    assert_same(grad(lambda x: vmap(total)(x, *rest).sum())(log_probs), expected)
    assert_same(jacfwd(total)(*batch), expected)
    # The tangent is NaN in the padding.
    _, tangent = jvp(lambda x: forced_align(x, *rest)[1], (log_probs,), (log_probs.clone(),))
    assert_same(tangent, forced_align(*batch)[1])


def test_scores_that_the_examples_share_get_each_examples_gradient():
    log_probs, *rest = full_batch(3)
    expected = on_the_path(log_probs[0].expand(3, -1, -1), *rest)
    dims = None, 0, 0, 0
    assert_same(vmap(grad(total), dims)(log_probs[0], *rest), expected)
    assert_same(grad(lambda x: vmap(total, dims)(x, *rest).sum())(log_probs[0]), expected.sum(0))


def test_derivatives_match_finite_differences_to_second_order():
    log_probs, *rest = full_batch(2)
    f = lambda x: forced_align(x.log_softmax(-1), *rest)[1].square()
    leaf = log_probs.clone().requires_grad_()
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(f, leaf, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(f, leaf, check_fwd_over_rev=True, **options)

    mask = on_the_path(log_probs, *rest)
    expected = hessian(lambda x: (x * mask).pow(3).sum())(log_probs)
    for outer, inner in itertools.product([jacfwd, jacrev], repeat=2):
        got = outer(inner(lambda x: forced_align(x, *rest)[1].pow(3).sum()))(log_probs)
        assert_close(got, expected)


def test_the_integers_may_be_refilled_before_the_backward_pass():
    log_probs, *rest = full_batch(2)
    expected, loss = on_the_path(log_probs, *rest), total(log_probs.requires_grad_(), *rest)
    for part in rest:
        part.zero_()
    assert_same(torch.autograd.grad(loss, log_probs)[0], expected)


def test_opcheck_and_the_out_variant(either_route):
    log_probs, *rest = full_batch(2)
    op, arguments = torch.ops.batchrules.forced_align, (log_probs, *rest, 0)
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    outs = torch.empty(0, dtype=torch.long), torch.empty(0, dtype=torch.float64)
    op(*arguments, out0=outs[0], out1=outs[1])
    assert_same(outs, op(*arguments))


def test_meta_tensors_give_shapes_and_dtypes():
    labels, scores = vmap(forced_align)(
        *(x.to("meta") for x in ragged_batch(3, 9, 3, 5, torch.half))
    )
    assert labels.shape == scores.shape == (3, 9) and labels.is_meta
    assert (labels.dtype, scores.dtype) == (torch.long, torch.half)


def test_a_symbolic_graph_takes_new_sizes():
    f = functionalize(vmap(grad(total)))
    graph = make_fx(f, tracing_mode="symbolic")(*ragged_batch(2, 9, 3, 5))
    batch = ragged_batch(5, 12, 4, 7)
    assert_same(graph(*batch), on_the_path(*batch))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_needs_no_retrace_for_new_lengths(dynamic):
    def f(*batch):
        return vmap(forced_align)(*batch), forced_align(batch[0][:1], batch[1][:1])

    torch.compiler.reset()
    backend = "aot_eager" if dynamic else "inductor"
    compiled = torch.compile(f, fullgraph=True, dynamic=dynamic, backend=backend)
    compiled(*ragged_batch(2, 9, 3, 5))
    batch = ragged_batch(6, 12, 4, 7) if dynamic else ragged_batch(2, 9, 3, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(*batch), f(*batch))


def test_a_compiled_function_has_the_same_gradient():
    torch.compiler.reset()
    log_probs, *rest = batch = ragged_batch(3, 9, 3, 5)
    expected = on_the_path(*batch)
    loss = torch.compile(total, fullgraph=True, backend="aot_eager")(
        log_probs.requires_grad_(), *rest
    )
    assert_same(torch.autograd.grad(loss, log_probs)[0], expected)


def test_an_exported_program_saves_loads_and_takes_new_sizes():
    class Aligner(torch.nn.Module):
        def forward(self, log_probs, targets):
            return forced_align(log_probs, targets)

    example = full_batch(2)[:2]
    shapes = [dict.fromkeys(range(t.dim()), torch.export.Dim.DYNAMIC) for t in example]
    file = io.BytesIO()
    torch.export.save(torch.export.export(Aligner(), example, dynamic_shapes=shapes), file)
    batch = torch.randn(4, 12, 7, dtype=torch.float64), torch.randint(1, 7, (4, 5))
    assert_same(torch.export.load(file).module()(*batch), forced_align(*batch))
