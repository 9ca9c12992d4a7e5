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
