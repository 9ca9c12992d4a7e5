import pytest
import torch
from simulated_device import SIMULATED
from torch.testing import assert_close

from batchrules._per_sample.factors import lookups

pytestmark = [
    pytest.mark.parametrize("where", ["cpu", SIMULATED], ids=["native", "torch ops"]),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str),
    pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (2, 300, 33)], ids=str),
]
ROWS = 11


def strided_lookups(shape, dtype):
    indices = torch.randint(ROWS, shape[1::-1]).T
    return indices, torch.randn(shape[::-1], dtype=dtype).permute(2, 1, 0)


def tables(indices, values):
    return torch.nn.functional.one_hot(indices, ROWS).double().mT @ values.double()


def test_merging_keeps_the_gradients_and_gives_their_norms(where, dtype, shape):
    given = strided_lookups(shape, dtype)
    indices, values, squares = (x.cpu() for x in lookups.merged(*(x.to(where) for x in given)))
    expected = tables(*given)
    assert_close(tables(indices, values).to(dtype), expected.to(dtype))
    assert_close(squares.to(dtype), expected.square().sum((1, 2)).to(dtype))
    assert_close(values.double().square().sum((1, 2)).to(dtype), squares.to(dtype))


def test_scaled_rows_are_added_to_a_part_of_a_wider_table(where, dtype, shape):
    indices, values = strided_lookups(shape, dtype)
    scales, table = torch.rand(shape[0], dtype=dtype), torch.randn(ROWS, shape[2] + 2, dtype=dtype)
    expected = table.clone()
    expected[:, 1:-1] += tables(indices, values).movedim(0, -1) @ scales.double()
    table = table.to(where)
    lookups.add_scaled(table[:, 1:-1], *(x.to(where) for x in (indices, values, scales)))
    assert_close(table.cpu(), expected)
