"""The table of `benchmarks/ctc.py --device`: our routes on a device, beside torch's kernels."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from timing import best_times, print_header, print_row
from torch import Tensor
from torch.func import grad, vmap

import batchrules
from batchrules._ops.ctc import torch_ops, triton_kernels
from batchrules._ops.sequence import backends

Route = Callable[[], torch.library.Library | None]
Contenders = dict[str, Callable[[], object]]

LEGEND = """\
Times are in ms, for one forward and backward pass, until the device has finished. `vmap` is
vmap(grad(F.ctc_loss)), and the rest are ordinary batched calls. cuDNN needs every input to have all
T frames. The gain is the faster of torch's kernels over the batched call of {route}.
`graph` is `vmap` replayed from a CUDA graph, which leaves out the time on the host.
"""


def routes_of(device: torch.device) -> dict[str, Route]:
    """How to install each of our routes. The best is last."""
    key = device.type.upper()
    routes: dict[str, Route] = {"torch ops": lambda: backends.register(key, torch_ops.KERNELS)}
    if device.type == "cpu":
        routes["CPU kernel"] = lambda: None
    elif device.type == "cuda" and importlib.util.find_spec("triton"):
        routes["Triton"] = lambda: backends.register(key, triton_kernels())
    return routes


@contextlib.contextmanager
def installed(route: Route) -> Iterator[None]:
    library = route()
    try:
        yield
    finally:
        if library is not None:
            library._destroy()


def step(loss: Callable[..., Tensor], log_probs: Tensor, *rest: object) -> object:
    return torch.autograd.grad(loss(log_probs, *rest), log_probs)


def torch_kernels(leaf: Tensor, targets: Tensor, *lengths: Tensor) -> Contenders:
    """Each gets its arguments in the form that suits it. They arrive here on the CPU."""
    lists = [t.tolist() for t in lengths]
    found: Contenders = {
        "native": functools.partial(step, F.ctc_loss, leaf, targets.to(leaf.device), *lists)
    }
    joined = targets[torch.arange(targets.shape[1]) < lengths[1][:, None]].int()
    if leaf.is_cuda and torch._use_cudnn_ctc_loss(leaf, joined, *lists, 0):
        found["cuDNN"] = functools.partial(step, F.ctc_loss, leaf, joined, *lists)
    return found


def captured(f: Callable[[], object]) -> Callable[[], None]:
    f()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        f()
    return graph.replay


def time_batch(
    batch: tuple[Tensor, ...], routes: Mapping[str, Route], device: torch.device, seconds: float
) -> dict[str, float]:
    def timed(contenders: Contenders) -> dict[str, float]:
        return best_times(contenders, seconds / (len(routes) + 1), min_rounds=2)

    logits, *rest = (t.to(device) for t in batch)
    log_probs = logits.log_softmax(-1)
    leaf = log_probs.transpose(0, 1).contiguous().requires_grad_()
    times = timed(torch_kernels(leaf, *batch[1:]))
    for name, route in routes.items():
        ours: Contenders = {
            name: functools.partial(step, batchrules.ctc_loss, leaf, *rest),
            f"{name}, vmap": functools.partial(vmap(grad(F.ctc_loss)), log_probs, *rest),
        }
        with installed(route):
            if name == "Triton":
                ours["Triton, graph"] = captured(ours["Triton, vmap"])
            times |= timed(ours)
    return times


def compare_routes(
    batches: Mapping[tuple[int, ...], tuple[Tensor, ...]], device: torch.device, seconds: float
) -> None:
    routes = routes_of(device)
    best = list(routes)[-1]
    theirs = ["native", "cuDNN"] if device.type == "cuda" else ["native"]
    columns = theirs + [name + form for name in routes for form in ("", ", vmap")]
    columns += ["Triton, graph"] * ("Triton" in routes)
    print(LEGEND.format(route=best))
    print_header("batch, T, S, C", "inputs", *columns, "gain")
    for shape, ragged in batches.items():
        forms = {"ragged": ragged}
        if "cuDNN" in theirs:
            forms["all T"] = (*ragged[:2], torch.full_like(ragged[2], shape[1]), ragged[3])
        for form, batch in forms.items():
            times = time_batch(batch, routes, device, seconds)
            cells = (f"{1e3 * times[name]:.3f}" if name in times else "-" for name in columns)
            gain = min(times[name] for name in theirs if name in times) / times[best]
            print_row([str(shape)[1:-1], form, *cells, f"{gain:.1f}"])
