import pytest
from torch._ops import OpOverload

from batchrules._core import tables, versions

PACKAGES = "batchrules.fallbacks", "batchrules._derivatives"
KEYS = [op for package in PACKAGES for rules in tables.families(package).values() for op in rules]


@pytest.mark.skipif(not versions.IS_REFERENCE, reason="others may lack an op")
def test_no_key_of_the_table_is_a_misspelt_op():
    assert [op for op in KEYS if not isinstance(op, OpOverload)] == []
