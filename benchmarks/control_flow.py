"""What splitting a batch costs and gains, beside torch.vmap and a Python loop.

python benchmarks/control_flow.py [--only REGEX]
"""

import argparse
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from timing import best_times, print_header, print_row
from torch import Tensor, nn
from torch.func import functional_call, grad

import batchrules
from batchrules._control_flow import hints

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # ours, and its peer
Case = tuple[str, str, Callable[[], Pair]]  # what it is, the peer's name, and how to build it
BATCH = 32


def mlp(width: int, depth: int = 2) -> nn.Module:
    layers = [x for _ in range(depth) for x in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers).requires_grad_(False)


def beside_vmap(func: Callable[..., Any], *batch: Tensor, **options: Any) -> Pair:
    return tuple(partial(vmap(func, **options), *batch) for vmap in (batchrules.vmap, torch.vmap))


def beside_loop(func: Callable[..., Tensor], *batch: Tensor) -> Pair:
    loop = lambda: torch.stack([func(*example) for example in zip(*batch, strict=True)])
    return partial(batchrules.vmap(func), *batch), loop


def gradients_beside_loop(
    loss: Callable[..., Tensor], model: nn.Module, batch: Any, same_function: bool = False
) -> Pair:
    """`loss` takes something to call as the model, and one example.

    The loop calls the model itself, which spares it `functional_call`, unless `same_function`.
    """
    params = dict(model.requires_grad_().named_parameters())

    def functional(params: dict[str, Tensor], example: Any) -> Tensor:
        return loss(lambda *args, **kwargs: functional_call(model, params, args, kwargs), example)

    def loop() -> dict[str, Tensor]:
        examples = [{k: v[i] for k, v in batch.items()} for i in range(BATCH)]
        leaves = list(params.values())
        one = partial(functional, params) if same_function else partial(loss, model)
        rows = [torch.autograd.grad(one(x), leaves, materialize_grads=True) for x in examples]
        return dict(zip(params, map(torch.stack, zip(*rows, strict=True)), strict=True))

    return partial(batchrules.per_sample_grad(functional), params, batch), loop


def mlp_gradients(width: int) -> Pair:
    model = mlp(width)
    loss = lambda params, x: functional_call(model, params, x).square().sum()
    params, x = dict(model.named_parameters()), torch.randn(BATCH, width)
    return beside_vmap(partial(grad(loss), params), x)


def own_length(width: int) -> Pair:
    model = mlp(width)
    x, lengths = torch.randn(BATCH, 2 * BATCH, width), BATCH + torch.randperm(BATCH)
    return beside_loop(lambda x, length: model(x[:length]).mean(0), x, lengths)


def own_length_at_the_end(width: int) -> Pair:
    model = mlp(width)
    x, lengths = torch.randn(BATCH, 2 * BATCH, width), BATCH + torch.randperm(BATCH)
    return beside_loop(lambda x, length: model(x)[:length].mean(0), x, lengths)


def own_steps(width: int) -> Pair:
    model = mlp(width, depth=1)

    def iterate(x: Tensor, steps: Tensor) -> Tensor:
        while steps > 0:
            x, steps = model(x), steps - 1
        return x

    return beside_loop(iterate, torch.randn(BATCH, width), 1 + torch.randperm(BATCH))


def own_length_gradients(width: int) -> Pair:
    batch = {"x": torch.randn(BATCH, 2 * BATCH, width), "length": BATCH + torch.randperm(BATCH)}
    loss = lambda model, example: model(example["x"][: example["length"]]).square().mean()
    return gradients_beside_loop(loss, mlp(width, depth=4), batch, same_function=True)


def ragged_mask(longest: int) -> Tensor:
    lengths = torch.linspace(longest, longest // 3, BATCH).round()[torch.randperm(BATCH)]
    return (torch.arange(longest) < lengths[:, None]).long()


def huggingface(name: str) -> Pair:
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    mask = ragged_mask(32)
    batch = {"input_ids": torch.randint(1, 1000, mask.shape) * mask, "attention_mask": mask}
    if name == "BERT":
        config = transformers.BertConfig(
            vocab_size=1000, intermediate_size=256, max_position_embeddings=64, **sizes
        )
        model = transformers.BertForSequenceClassification(config)
        batch["labels"] = torch.randint(2, (BATCH,))
    elif name == "GPT-2":
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=1000, n_positions=64, **sizes)
        )
        batch["labels"] = batch["input_ids"].masked_fill(mask == 0, -100)
    else:
        config = transformers.Wav2Vec2Config(
            intermediate_size=256,
            conv_dim=[32] * 7,
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=4,
            feat_extract_norm="layer",
            **sizes,
        )
        model, mask = transformers.Wav2Vec2ForCTC(config), ragged_mask(8000)
        labels = torch.randint(1, 32, (BATCH, 4)).masked_fill(ragged_mask(4) == 0, -100)
        batch = {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask}
        batch["labels"] = labels
    loss = lambda model, example: model(**{k: v[None] for k, v in example.items()}).loss
    return gradients_beside_loop(loss, model.eval(), batch)


def cases() -> Iterator[Case]:
    rows = lambda width: torch.randn(BATCH, width)
    yield "no split: one op", "torch.vmap", lambda: beside_vmap(torch.sin, rows(16))
    for width in (16, 256):
        name = f"no split: MLP of width {width}"
        yield name, "torch.vmap", lambda width=width: beside_vmap(mlp(width, 8), rows(width))
        yield f"{name}, gradients", "torch.vmap", partial(mlp_gradients, width)
    dropped = nn.Sequential(mlp(256), nn.Dropout(), mlp(256))
    yield (
        "no split: MLP with dropout",
        "torch.vmap",
        lambda: beside_vmap(dropped, rows(256), randomness="different"),
    )
    for width in (16, 256):
        name = f"no two agree, width {width}"
        yield f"{name}: x[:length] first", "loop", partial(own_length, width)
        yield f"{name}: x[:length] last", "loop", partial(own_length_at_the_end, width)
        yield f"{name}: while", "loop", partial(own_steps, width)
        yield f"{name}: gradients", "loop", partial(own_length_gradients, width)
    for name in ("BERT", "GPT-2", "wav2vec2"):
        yield f"{name} on a padded batch, gradients", "loop", partial(huggingface, name)


def as_first_call(run: Callable[[], Any]) -> None:
    hints._hints.clear()
    run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regex that picks cases by name")
    only = parser.parse_args().only
    warnings.filterwarnings("ignore", ".*one at a time")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print_header(f"batch of {BATCH}", "ours, ms", "peer", "peer, ms", "ours / peer", "first call")
    for name, peer, build in cases():
        if not re.search(only, name):
            continue
        torch.manual_seed(0)
        ours, theirs = build()
        if "dropout" not in name:
            torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
        times = best_times({"ours": ours, "peer": theirs})
        # Apart, since forgetting would make every call of ours a first one.
        cold = best_times({"first": partial(as_first_call, ours), "peer": theirs})
        ms = [f"{1e3 * seconds:.3g}" for seconds in times.values()]
        ratios = times["ours"] / times["peer"], cold["first"] / cold["peer"]
        print_row([name, ms[0], peer, ms[1], *(f"{ratio:.2f}" for ratio in ratios)])


if __name__ == "__main__":
    main()
