import pytest
import torch
from torch.func import vmap

from batchrules.testing import assert_vmap_matches_loop

ALL = slice(None)
MASK = torch.eye(3, dtype=torch.bool)
# Every size is 3, so that misplaced dims raise no error.
PLACES = {
    "i": lambda i: (i,),
    ":, i": lambda i: (ALL, i),
    ":, :, i": lambda i: (ALL, ALL, i),
    ":, matrix, i": lambda i: (ALL, i[:, None], i),
    "i, :, i": lambda i: (i, ALL, i),
    ":, i, :, i": lambda i: (ALL, i, ALL, i),
    ":, mask": lambda i: (ALL, MASK),
    ":, mask, i": lambda i: (ALL, MASK, i),
    "mask, :, i": lambda i: (MASK, ALL, i),
    ":, row mask, i": lambda i: (ALL, MASK.any(0), i),
}


@pytest.fixture
def example():
    return torch.randn(3, 3, 3, 3, dtype=torch.float64), torch.tensor([2, 0, 1])


@pytest.mark.parametrize("name", PLACES)
def test_reading_matches_the_loop(name, example):
    assert_vmap_matches_loop(lambda x, index: x[PLACES[name](index)], *example)


@pytest.mark.parametrize("dropped", [0, 1, 4], ids=["full", "broadcast", "scalar"])
@pytest.mark.parametrize("name", PLACES)
def test_writing_matches_the_loop(name, dropped, example):
    def assign(x, index, values):
        x[PLACES[name](index)] = values
        return x

    x, index = example
    values = torch.randn(x[PLACES[name](index)].shape[dropped:], dtype=x.dtype)
    assert_vmap_matches_loop(assign, x, index, values)


def test_a_mask_of_the_wrong_shape_is_an_error():
    with pytest.raises(IndexError, match="shape of the mask"):
        vmap(lambda x: x[:, MASK])(torch.zeros(2, 3, 4, 4))
