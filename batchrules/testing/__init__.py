"""Checks vmap against a Python loop. Only the names in `__all__` are public."""

from batchrules.testing._compare import assert_vmap_matches_loop

__all__ = ["assert_vmap_matches_loop"]
