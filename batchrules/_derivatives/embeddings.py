"""Forward mode and second derivatives of `embedding_bag`, which torch lacks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from batchrules._core.plumbing import differentiate_as
from batchrules._core.tables import aten
from batchrules._derivatives._formulas import constant, variation
from batchrules._derivatives._orders import BEYOND_GRADIENT
from batchrules._ops.bags import MAX, MEAN, bag_of_each


def bag(op: OpOverload, table: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    by_freq, mode, sparse, weights, _, padding = options
    value, bag_of, sizes, winners = constant(op, table, indices, offsets, *options)
    bags, places = len(value), bag_of_each(indices, offsets, offsets[:0]).long()
    used = (places >= 0) & (places < bags) & (indices != padding)
    if by_freq:  # An index that is not used must not count, so it looks up a spare row.
        indices, table = indices.where(used, table.shape[0]), F.pad(table, (0, 0, 0, 1))
    rows = F.embedding(indices, table, scale_grad_by_freq=by_freq, sparse=sparse)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    places = places.where(used, bags).unsqueeze(1).expand_as(rows)
    how = {MEAN: "mean", MAX: "amax"}.get(mode, "sum")
    spare = rows.new_zeros(bags + 1, rows.shape[1])  # the last bag takes what is not used
    reduced = spare.scatter_reduce(0, places, rows, how, include_self=False)[:bags]
    return value + variation(reduced), bag_of, sizes, winners


RULES = {
    aten._embedding_bag.default: differentiate_as(bag, BEYOND_GRADIENT),
    aten._embedding_bag_forward_only.default: differentiate_as(bag, BEYOND_GRADIENT),
}
