"""Corrections of the derivatives that torch gets wrong, or lacks, under a transform.

Each module here without a leading underscore is one family of ops.
"""

from batchrules._core import tables

tables.add_families(__name__)
