"""Forward mode of `grid_sample`, which torch lacks."""

import itertools
import math

from torch import Tensor

from batchrules._core.plumbing import differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import formula
from batchrules._derivatives._orders import BEYOND_GRADIENT

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_CUBIC = -0.75  # torch gives the free parameter of the cubic kernel this value


def _padded(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Moves a coordinate that is outside the image to where the padding reads."""
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        x = low + span - ((x - low).remainder(2 * span) - span).abs()
    return x if padding == ZEROS else aten.hardtanh.default(x, 0, size - 1)


def _cubic_weight(distance: Tensor, near: bool) -> Tensor:
    if near:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return _CUBIC * (((distance - 5) * distance + 8) * distance - 4)


def _taps(
    grid: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Lists the pixels that a point reads along one axis, as (index, weight, is inside)."""
    x = (grid + 1) * (size - 1) / 2 if align_corners else ((grid + 1) * size - 1) / 2
    if mode != BICUBIC:
        x = _padded(x, size, padding, align_corners)
    left = x.detach().floor()
    t = x - left
    if mode == NEAREST:
        taps = [(x.detach().round(), 1 + 0 * t)]
    elif mode == BILINEAR:
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        taps = [
            (_padded(left + k, size, padding, align_corners), _cubic_weight(distance, k in (0, 1)))
            for k, distance in zip(range(-1, 3), (t + 1, t, 1 - t, 2 - t), strict=True)
        ]
    inside = [(place >= 0) & (place < size) for place, _ in taps]
    return [
        (i.where(ok, 0).long(), w.where(ok, 0), ok) for (i, w), ok in zip(taps, inside, strict=True)
    ]


@formula
def grid_sample(
    image: Tensor,
    grid: Tensor,
    mode: int = BILINEAR,
    padding: int = ZEROS,
    align_corners: bool = True,
) -> Tensor:
    """The defaults are the only options of cuDNN's op, which does not take them as arguments."""
    sizes, pixels = image.shape[2:], image.flatten(2)
    points = grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]  # the grid gives x first
    axes = [_taps(x, n, mode, padding, align_corners) for x, n in zip(points, sizes, strict=True)]
    terms = []
    for taps in itertools.product(*axes):
        places = [index * math.prod(sizes[k + 1 :]) for k, (index, *_) in enumerate(taps)]
        term = pixels.gather(2, sum(places[1:], places[0]).expand(-1, image.shape[1], -1))
        for _, _, exists in taps:  # the pixel that stands in may be NaN
            term = term.where(exists, 0)
        for _, weight, _ in taps:
            term = term * weight
        terms.append(term)
    return sum(terms[1:], terms[0])


RULES = dict.fromkeys(
    [aten.cudnn_grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default],
    differentiate_as(grid_sample, BEYOND_GRADIENT),
)
