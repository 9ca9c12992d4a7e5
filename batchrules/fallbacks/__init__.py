"""The batch rules that are written in Python, and the way to add one.

Each module here without a leading underscore is one family of ops. Only the names in `__all__` are
public.
"""

from batchrules._core import tables
from batchrules._core.plumbing import Batched, decompose, intercept
from batchrules.fallbacks._generic import fold_into_dim0, pointwise
from batchrules.fallbacks._register import register

__all__ = ["Batched", "decompose", "fold_into_dim0", "intercept", "pointwise", "register"]

tables.add_families(__name__)
