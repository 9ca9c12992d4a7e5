from collections import Counter

import pytest
import torch
from torch._ops import OpOverload

from batchrules import fallbacks

KEYS = [op for rules in fallbacks._families().values() for op in rules]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="others may lack an op")
def test_no_key_of_the_table_is_a_misspelt_op():
    assert [op for op in KEYS if not isinstance(op, OpOverload)] == []


def test_no_op_is_in_two_families():
    assert [op for op, count in Counter(KEYS).items() if count > 1] == []
