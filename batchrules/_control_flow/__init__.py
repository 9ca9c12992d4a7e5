"""Values and shapes that differ between examples, and `batchrules.vmap`."""
