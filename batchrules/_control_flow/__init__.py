"""Runs code whose values and shapes differ between examples, and provides `batchrules.vmap`.

"A walk through a split" and "State" in docs/architecture.md define the words that are used here.
"""
