"""einsum, bilinear, matrix products and attention under vmap, against stock's rules."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from models import best_milliseconds
from timing import print_header, print_row
from torch import randn
from torch.func import grad, vmap

Run = Callable[[], object]


def mapped(f: Callable, batched: list[torch.Tensor], shared: list[torch.Tensor]) -> Run:
    return partial(vmap(f, (0,) * len(batched) + (None,) * len(shared)), *batched, *shared)


def gradient(f: Callable, *argnums: int) -> Callable:
    return grad(lambda *args: f(*args).square().sum(), argnums)


def cases() -> Iterator[tuple[str, Run]]:
    chain = partial(torch.einsum, "ij,jk,kl,lm->im")
    weights = [randn(256, 256), randn(256, 256), randn(256, 128)]
    yield "`ij,jk,kl,lm->im`, 256 of 64x256", mapped(chain, [randn(256, 64, 256)], weights)
    yield "the same, 256 of 1x256", mapped(chain, [randn(256, 1, 256)], weights)
    small = [randn(4, 4) for _ in range(3)]
    yield "the same, 2 of 1x4: the attempt alone", mapped(chain, [randn(2, 1, 4)], small)
    pair = partial(torch.einsum, "ij,jk->ik")
    yield "`ij,jk->ik`, 2 of 1x4: nothing to plan", mapped(pair, [randn(2, 1, 4)], small[:1])
    heads = partial(torch.einsum, "hi,hij->hj")
    yield "`hi,hij->hj`, 256 of 8x64", mapped(heads, [randn(256, 8, 64)], [randn(8, 64, 64)])

    after = lambda x, weight: weight @ x
    for left, right in ((256, 256), (256, 8)), ((8, 64, 64), (8, 64, 8)):
        name = f"shared left {'x'.join(map(str, left))}, 256 of 8 columns"
        yield name, mapped(after, [randn(256, *right)], [randn(left)])

    inputs, weight = [randn(256, 4, 64), randn(256, 4, 64)], [randn(32, 64, 64)]
    yield "`bilinear`, 256 of 4x64, 32 outputs", mapped(F.bilinear, inputs, weight)
    yield "its per-sample gradients", mapped(gradient(F.bilinear, 0, 1, 2), inputs, weight)

    layer = gradient(F.linear, 1)
    yield "`linear` gradients, 256 of 16 to 16", mapped(layer, [randn(256, 16)], [randn(16, 16)])
    attention = gradient(F.scaled_dot_product_attention, 0, 1, 2)
    for shape in (1, 4, 16, 16), (1, 4, 256, 32):
        name = f"attention gradients, 32 of {'x'.join(map(str, shape))}"
        yield name, mapped(attention, list(randn(3, 32, *shape)), [])


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print_header("case", "stock", "ours", "stock / ours")
    for name, run in cases():
        stock, ours = best_milliseconds({"stock": run, "ours": run}, seconds=2).values()
        print_row([name, f"{stock:.3f} ms", f"{ours:.3f} ms", f"{stock / ours:.2f}"])


if __name__ == "__main__":
    main()
