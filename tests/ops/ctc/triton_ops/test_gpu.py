"""What only a GPU can show of the Triton kernels: real sizes, real threads and real streams."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from ctc_reference import close, ours, ragged_batch, stock
from torch.func import grad, grad_and_value, jvp, vmap

import batchrules

# Each is N, T, S, C. Together they take every number of threads, and up to five blocks.
SHAPES = [
    (16, 50, 30, 20),
    (256, 32, 10, 96),
    (32, 150, 40, 28),
    (16, 800, 200, 32),
    (32, 150, 20, 5000),
    (3, 2400, 1100, 1500),
]
TINY = 2, 6, 2, 4  # what the interpreter takes in their place


def derivatives(x, v, *rest):
    return jvp(grad_and_value(lambda x: F.ctc_loss(x, *rest, reduction="sum")), (x,), (v,))


def arguments_at(shape, device, dtype=torch.float32):
    if device.type == "cpu" and shape != SHAPES[0]:
        pytest.skip("too large for Triton's interpreter")
    x, *rest = ragged_batch(*(TINY if device.type == "cpu" else shape), dtype=dtype)
    return x, torch.randn_like(x), *rest


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("shape", SHAPES)
def test_values_match_the_cpu_kernel(device, runner, shape, dtype, tolerance):
    x, v, targets, frames, lengths = arguments_at(shape, device, dtype)
    (gradient, loss), (product, slope) = derivatives(
        x.double(), v.double(), targets, frames, lengths
    )
    for labels in (targets, targets[torch.arange(targets.shape[1]) < lengths[:, None]]):
        first, second = runner(device)(derivatives, x, v, labels, frames, lengths)
        close([t.double() for t in (*first, second[0])], [gradient, loss, product], tolerance)
        # The terms of the slope cancel, so its error goes by their size and not by its own.
        assert abs(second[1] - slope) <= tolerance * (gradient * v).norm()


@pytest.mark.parametrize("shape", SHAPES)
def test_each_run_gives_the_same_bits(device, runner, shape):
    arguments = arguments_at(shape, device)
    expected = runner(device)(derivatives, *arguments)
    for _ in range(1 if device.type == "cpu" else 5):
        close(runner(device)(derivatives, *arguments), expected, tolerance=0)


@pytest.mark.parametrize("confidence", [1, 30, 3000])
@pytest.mark.parametrize(("frames", "width"), [(1000, 400), (10_000, 150)])
def test_float32_gradients_stay_within_1e_5_of_float64(gpu, runner, frames, width, confidence):
    log_probs, *rest = ragged_batch(2, frames, width, 9, dtype=torch.float32)
    log_probs = (confidence * log_probs).log_softmax(-1)
    (loss, gradient), expected = runner(gpu)(ours, log_probs, *rest), stock(log_probs, *rest)
    torch.testing.assert_close(loss, expected[0], rtol=2e-7, atol=0)
    torch.testing.assert_close(gradient, expected[1], rtol=0, atol=1e-5)


def test_offsets_may_pass_32_bits(gpu, installed):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of GPU memory")
    x, *rest = ragged_batch(2, 40, 5, 7, dtype=torch.float32)
    wide = torch.zeros(40, 2, 2**25, device=gpu)
    wide[..., :7] = x
    with installed("CUDA"):
        got = grad(batchrules.ctc_loss)(wide, *rest)
    close(got[..., :7].cpu(), grad(batchrules.ctc_loss)(x, *rest), 1e-6)
    assert not got[..., 7:].any()


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("loss", [F.ctc_loss, batchrules.ctc_loss])
@pytest.mark.parametrize("form", [torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.tolist])
def test_the_host_never_waits(gpu, installed, loss, form):
    x, targets, *lengths = ragged_batch(*SHAPES[0], dtype=torch.float32)
    f = lambda x, *rest: jvp(grad(lambda x: loss(x, *rest)), (x,), (x,))
    arguments = x.to(gpu), targets.to(gpu), *map(form, lengths)
    with installed("CUDA"):
        f(*arguments)  # compiles
        with no_synchronisation():
            got = f(*arguments)
    close([t.cpu() for t in got], list(f(x, targets, *lengths)), 1e-5)


def test_a_cuda_graph_takes_new_scores_labels_and_lengths(gpu, installed):
    f = vmap(grad_and_value(F.ctc_loss), (1, 0, 0, 0))
    inputs = [t.to(gpu) for t in ragged_batch(*SHAPES[2], dtype=torch.float32)]
    graph = torch.cuda.CUDAGraph()
    with installed("CUDA"):
        f(*inputs)  # compiles
        with torch.cuda.graph(graph):
            outputs = f(*inputs)

    batch = ragged_batch(*SHAPES[2], dtype=torch.float32)
    expected = f(*batch)
    batch[1][0, 0] = -100
    expected[0][0] = expected[1][0] = math.nan
    for old, new in zip(inputs, batch, strict=True):
        old.copy_(new)
    graph.replay()
    close([t.cpu() for t in outputs], list(expected), 1e-5)
