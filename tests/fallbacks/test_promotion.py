import itertools

import torch

from batchrules import fallbacks
from batchrules.fallbacks._promotion import result_type

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int64,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def test_result_type_is_that_of_one_example():
    tensors = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((), (2,))]
    for a, b in itertools.product(tensors, repeat=2):
        batches = [fallbacks.Batched(each.unsqueeze(0), 0, 1) for each in (a, b)]
        assert result_type(batches) == torch.result_type(a, b), (a, b)
