"""The Jacobian of per-line CTC losses, and the top eigenvalue of the Hessian of their mean.

Stock torch has no second derivative of the CTC loss, and no batch rule for its first.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from digit_lines import Lines, Reader, make_lines, train
from matplotlib.figure import Figure
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.func import grad, jacrev, jvp, vmap
from torch.nn.utils import parameters_to_vector

import batchrules  # noqa: F401 - gives F.ctc_loss its batch rule and its higher derivatives

Function = Callable[[Tensor], Tensor]


def losses_of_weights(reader: Reader, lines: Lines) -> Function:
    """The lines' losses as a function of one flat vector of weights."""
    shapes = {name: param.shape for name, param in reader.named_parameters()}

    def losses(weights: Tensor) -> Tensor:
        parts = weights.split([shape.numel() for shape in shapes.values()])
        params = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return reader.losses(params, lines)

    return losses


def top_eigenpair(loss: Function, weights: Tensor) -> tuple[float, Tensor]:
    """The Hessian's largest eigenvalue and its eigenvector, by Lanczos iteration."""

    def hessian_times(vector: np.ndarray) -> np.ndarray:
        return jvp(grad(loss), (weights,), (torch.tensor(vector).view_as(weights),))[1].numpy()

    hessian = LinearOperator((len(weights),) * 2, hessian_times, dtype=weights.numpy().dtype)
    start = torch.randn_like(weights).numpy()
    values, vectors = eigsh(hessian, k=1, which="LA", v0=start, tol=1e-6)
    return float(values[0]), torch.from_numpy(vectors[:, 0])


def draw(
    jacobian: Tensor, loss: Function, weights: Tensor, eigenvalue: float, direction: Tensor
) -> Figure:
    """How the lines' gradients agree, and the loss along the sharpest direction."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)

    rows = F.normalize(jacobian, dim=1)
    figure.colorbar(left.imshow((rows @ rows.T).numpy(), cmap="RdBu_r", vmin=-1, vmax=1))
    left.set(title="Cosine between rows of the Jacobian", xlabel="line", ylabel="line")

    steps = torch.linspace(-1, 1, 21) * (loss(weights) / abs(eigenvalue)).sqrt()
    random = F.normalize(torch.randn_like(weights), dim=0)
    for label, along in ("top eigenvector", direction), ("random direction", random):
        right.plot(steps, vmap(loss)(weights + steps[:, None] * along), "o", ms=4, label=label)
    slope = jacobian.mean(0) @ direction
    parabola = loss(weights) + slope * steps + eigenvalue * steps**2 / 2
    right.plot(steps, parabola, "k", lw=1, label=f"parabola of curvature {eigenvalue:.1f}")
    right.set(title="The loss near the trained weights", xlabel="step", ylabel="mean CTC loss")
    right.locator_params(nbins=5)
    right.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=48, help="how many unseen lines to measure on")
    parser.add_argument("--steps", type=int, default=300, help="training steps")
    parser.add_argument("--picture", type=Path, default=Path("curvature.png"))
    args = parser.parse_args(argv)
    if min(args.lines, args.steps) < 1:
        parser.error("--lines and --steps must be at least 1")
    if not args.picture.parent.is_dir():
        parser.error(f"--picture: there is no folder {args.picture.parent}")

    torch.manual_seed(0)
    reader = Reader(channels=24)
    train(reader, make_lines(2000), args.steps)
    lines = make_lines(args.lines, held_out=True)
    weights = parameters_to_vector(reader.parameters()).detach()
    losses = losses_of_weights(reader, lines)
    loss = lambda weights: losses(weights).mean()

    jacobian = jacrev(losses, chunk_size=64)(weights)
    steepest = int(jacobian.norm(dim=1).argmax())
    print(f"Jacobian: {len(jacobian)} lines by {len(weights):,} weights.")
    print(f"Its longest row is that of line {steepest}, {lines.transcripts()[steepest]}.")
    eigenvalue, direction = top_eigenpair(loss, weights)
    print(f"Top Hessian eigenvalue: {eigenvalue:.4g}")
    draw(jacobian, loss, weights, eigenvalue, direction).savefig(args.picture, dpi=110)
    print(f"Picture: {args.picture}")


if __name__ == "__main__":
    main()
