"""An interrupt at any line leaves no level, mode, patch or edit behind."""

import contextlib
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loop_checks import thread_state
from state_models import INNOCENT, LEAKY, WIDTH, state_of
from torch import nn
from torch.func import functional_call
from torch.nn.utils._named_member_accessor import NamedMemberAccessor
from torch.testing import assert_close

import batchrules
from batchrules._control_flow.draws import _following
from batchrules._control_flow.state.keeper import running
from batchrules._core.watch import Record

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")
TRIES = 60


def everything():
    methods = nn.Module._call_impl, nn.Module.__setattr__, NamedMemberAccessor.swap_tensors_dict
    patches = [x.__code__ for x in methods], torch.random.default_generator
    return thread_state(), patches, running.keepers, _following.calls


def interrupted(call, at):
    """Raises at the `at`th line that runs. Returns how many lines ran if there are fewer."""
    lines = itertools.count()

    def trace(frame, event, arg):
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        call()
    finally:
        sys.settrace(before)
    return next(lines)


def test_an_exception_that_skips_the_end_of_a_pass_leaves_no_watch():
    def raise_on_exit(frame, event, arg):
        if event == "call" and frame.f_code is Record.__exit__.__code__:
            raise TimeoutError  # A signal's handler may do this. It also ends the profiling.

    before = everything()
    sys.setprofile(raise_on_exit)
    try:
        assert batchrules.vmap(torch.neg)(torch.ones(2)).tolist() == [-1, -1]
    finally:
        sys.setprofile(None)
    assert everything() == before


def test_an_interrupt_in_the_clean_up_after_a_refusal_leaves_nothing_behind():
    def call():
        with contextlib.suppress(RuntimeError):
            step(dict(model.named_parameters()), torch.randn(2, 2, WIDTH, dtype=torch.double))

    def sweep():
        before, start, lines = everything(), state_of(model), interrupted(call, -1)
        for at in range(lines - 120, lines):
            with contextlib.suppress(KeyboardInterrupt):
                interrupted(call, at)
            assert everything() == before, at
            assert_close(state_of(model), start)

    model = LEAKY["averages_by_rebinding"][0]()
    step = batchrules.clipped_grad(lambda params, x: functional_call(model, params, x).sum(), 1)
    call()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sweep).result()


def forward(model, x):
    x = torch.dropout(model(x), 0.1, True)
    return x.sum() if x[0, 0] > 0 else x.sin().sum()


CALLS = {
    "vmap": lambda model, xs: batchrules.vmap(lambda x: forward(model, x), randomness="same")(xs),
    **{
        function.__name__: lambda model, xs, function=function: function(
            lambda params, x: forward(lambda x: functional_call(model, params, x), x),
            randomness="different",
        )(dict(model.named_parameters()), xs)
        for function in (batchrules.per_sample_grad, batchrules.grad_norms)
    },
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("entry", "make"),
    [
        ("vmap", INNOCENT["caches_a_table"]),
        ("per_sample_grad", LEAKY["averages_in_place"][0]),
        ("grad_norms", INNOCENT["counts_through_data"]),
    ],
)
def test_an_interrupt_leaves_nothing_behind(entry, make):
    # An interrupt that is raised by a trace function may stay the thread's current exception.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt_at_many_lines, entry, make).result()


def interrupt_at_many_lines(entry, make):
    def prepared():
        torch.manual_seed(0)
        model, xs = make(), torch.randn(5, 2, WIDTH, dtype=torch.double)
        return model, lambda: CALLS[entry](model, xs)

    model, call = prepared()
    start, want, end = state_of(model), call(), state_of(model)
    before, lines = everything(), interrupted(prepared()[1], -1)
    gc.freeze()  # A collection then takes no time.
    try:
        for at in range(0, lines, max(lines // TRIES, 1)):
            model, call = prepared()
            params = list(model.parameters())
            try:
                interrupted(call, at)
            except KeyboardInterrupt:
                assert everything() == before, at
            gc.collect()
            assert everything() == before, at
            assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
            try:
                assert_close(state_of(model), start)
            except (AssertionError, TypeError):  # The call had all but returned.
                assert_close(state_of(model), end)
    finally:
        gc.unfreeze()
    assert_close(prepared()[1](), want)
