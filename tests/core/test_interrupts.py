"""A timer's signal stands for Ctrl-C. Its handler sees whether a kernel is still at work."""

import signal

import pytest
import torch
from torch.testing import assert_close

import batchrules


def ctc(size):
    scores, targets = torch.randn(8 * size, 2, 3), torch.tensor([1, 2]).repeat(2, size)
    return lambda: batchrules.ctc_loss(scores, targets, [8 * size, 8], [2 * size, 2])


def gru(size):
    layer, x = torch.nn.GRU(1, 1024).requires_grad_(False), torch.randn(1, size, 1, 1)
    return lambda: torch.vmap(layer)(x)[1]


def transducer(size):
    """Every cell has the same logits, so a long call takes little memory."""
    frames, labels = size // 8 + 1, min(size, 200)
    logits = torch.randn(32768).expand(2, frames, labels + 1, -1)
    lengths = torch.tensor([frames] * 2), torch.tensor([labels] * 2)
    return lambda: batchrules.rnnt_loss(logits, torch.ones(2, labels, dtype=torch.long), *lengths)


def alignment(size):
    scores, targets = torch.randn(2, 8 * size, 3), torch.tensor([1, 2]).repeat(2, 2 * size)
    return lambda: batchrules.forced_align(scores, targets, [8 * size, 8], [4 * size, 2])


@pytest.fixture
def timer():
    """Calls a handler every 20 ms of CPU time. Signals that come while one waits count as one."""
    before = signal.getsignal(signal.SIGVTALRM)

    def start(handler):
        signal.signal(signal.SIGVTALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)

    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)
    torch.set_num_threads(1)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("make", [ctc, gru, transducer, alignment])
def test_a_handler_that_raises_stops_the_kernel_and_the_next_call_works(timer, make, threads):
    short, long, calls = make(4), make(20_000), []
    expected = short()

    def handler():
        calls.append(None)
        if len(calls) == 8:  # more than can come before the kernel and after it
            raise KeyboardInterrupt

    torch.set_num_threads(threads)
    with pytest.raises(KeyboardInterrupt):
        timer(handler)
        long()
    assert_close(short(), expected)


def test_a_handler_that_returns_leaves_the_result_alone_even_if_it_runs_the_kernel(timer):
    short, long = ctc(4), ctc(4000)
    expected = long()
    timer(short)
    assert torch.equal(long(), expected)
