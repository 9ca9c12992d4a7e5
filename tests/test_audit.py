import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from custom_ops import define
from torch.func import grad, vmap

import batchrules

XS = torch.randn(2, 3)
double = define(lambda x: x * 2)  # has no rule


def test_an_interrupt_while_a_line_is_noted_stops_the_call(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(batchrules._audit, "users_line", interrupt)
    with batchrules.audit(), pytest.raises(KeyboardInterrupt):
        batchrules.grad_norms(torch.dot)(XS[0], XS)


class LoopsInBackward(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: double(gradient))


def batched_backward():
    x = torch.ones(3, requires_grad=True)
    return torch.autograd.grad(LoopsInBackward.apply(x), x, XS, is_grads_batched=True)


def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return vmap(double)(XS)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda: vmap(double)(XS), id="custom op"),
        pytest.param(lambda: vmap(grad(lambda x: LoopsInBackward.apply(x).sum()))(XS), id="grad"),
        pytest.param(batched_backward, id="older vmap"),
        pytest.param(quietly, id="warnings ignored"),
    ],
)
def test_it_sees_a_loop_and_takes_the_place_of_the_warning(run, capfd, recwarn):
    with batchrules.audit() as report:
        run()
    assert report.fallbacks == {double.name(): 1}
    assert not capfd.readouterr().err and not recwarn


@pytest.mark.parametrize("op", [torch.histc, torch.ops.aten.histc, torch.ops.aten.histc.default])
def test_it_sees_a_stock_op_however_it_is_called(op):
    with batchrules.disabled(), batchrules.audit() as report:
        vmap(op)(XS)
    assert report.fallbacks == {"aten::histc": 1}


def test_an_in_place_op_is_named_with_its_overload():
    with batchrules.disabled(), batchrules.audit() as report:
        vmap(lambda x: x.clone().lerp_(x, x))(XS)
    assert report.fallbacks == {"aten::lerp_.Tensor": 1}


def test_the_table_has_the_calls_from_each_line_and_a_hint():
    with batchrules.audit() as report:
        line = inspect.currentframe().f_lineno
        vmap(double)(XS)
        vmap(lambda x: double(double(x)))(XS)
    assert report.fallbacks == {double.name(): 3}
    _, most, fewest, hint = str(report).splitlines()
    assert most.split()[:2] == [double.name(), "2"] and most.endswith(f"test_audit.py:{line + 2}")
    assert fewest.endswith(f"test_audit.py:{line + 1}")
    assert "batchrules.fallbacks.register" in hint


def test_a_block_without_loops_passes_strict():
    with batchrules.audit(strict=True) as report:
        vmap(torch.sin)(XS)
        double(XS)
    assert report.fallbacks == {} and str(report) == "No op looped over a batch."


def test_strict_raises_with_the_report():
    with pytest.raises(RuntimeError, match=double.name()), batchrules.audit(strict=True):
        vmap(double)(XS)


def test_an_error_in_the_block_comes_through_and_ends_the_audit():
    with pytest.raises(IndexError), batchrules.audit(strict=True) as report:
        vmap(lambda x: double(x)[5])(XS)
    with batchrules.disabled(), pytest.warns(UserWarning, match="performance drop"):
        vmap(torch.histc)(XS)
    assert report.fallbacks == {double.name(): 1}
    assert not torch._C._debug_only_are_vmap_fallback_warnings_enabled()


def test_it_works_with_torchs_warning_off_and_leaves_it_off(recwarn):
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    try:
        with batchrules.disabled():
            with batchrules.audit() as report:
                vmap(torch.histc)(XS)
            vmap(torch.histc)(XS)
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)
    assert report.fallbacks and not recwarn


def test_other_warnings_come_through():
    with batchrules.audit(), pytest.warns(UserWarning, match="degrees of freedom"):
        vmap(torch.var)(XS[:, :1])


def test_nested_audits_each_see_their_own_block():
    with batchrules.audit() as outer:
        with batchrules.audit() as inner:
            vmap(double)(XS)
        vmap(double)(XS)
    assert (outer.fallbacks, inner.fallbacks) == ({double.name(): 2}, {double.name(): 1})


def test_each_thread_has_its_own_audit():
    def count(calls):
        with batchrules.audit() as report:
            for _ in range(calls):
                vmap(double)(XS)
        return report.fallbacks[double.name()]

    with batchrules.audit(strict=True), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, [10, 20, 30])) == [10, 20, 30]


SIGNED = torch.tensor([1.0, -2.0, 3.0, -4.0])


def splits(x):
    return x if x > 0 else -x


def needs_a_loop(x):
    return x * x.numpy().item()


def edits_a_shared_tensor(x):
    return x + SIGNED.mul_(1).sum()


def is_first_line(line, func):
    return line.endswith(f"test_audit.py:{func.__code__.co_firstlineno + 1}")


def test_a_split_is_listed_with_its_line_and_passes_strict():
    with batchrules.audit(strict=True) as report:
        for _ in range(2):
            batchrules.vmap(splits)(SIGNED)
    ((line, times),) = report.splits.items()
    assert is_first_line(line, splits) and times == 2 and not report.loops
    assert "truth value" in str(report) and line in str(report)


@pytest.mark.parametrize(
    ("func", "reason"), [(needs_a_loop, ".numpy()"), (edits_a_shared_tensor, "edits a tensor")]
)
def test_a_last_resort_loop_is_listed_with_its_line_in_place_of_the_warning(func, reason, recwarn):
    with batchrules.audit() as report:
        batchrules.vmap(func)(SIGNED)
    ((line, examples),) = report.loops.items()
    assert is_first_line(line, func) and examples == 4
    assert reason in str(report) and not recwarn


def test_strict_raises_for_a_last_resort_loop():
    with pytest.raises(RuntimeError, match="ran in a loop"), batchrules.audit(strict=True):
        batchrules.vmap(needs_a_loop)(SIGNED)


def test_nested_audits_both_see_a_split():
    with batchrules.audit() as outer, batchrules.audit() as inner:
        batchrules.vmap(splits)(SIGNED)
    assert outer.splits == inner.splits != {}
