"""State is whatever outlives a call of the user's function: a tensor that is edited in place or
through `.data`, a module's attribute, a cache.

keeper.py decides which edits a call makes, and store.py undoes those of each pass: journal.py for
tensors and snapshot.py for modules. dummies.py finds the edits that follow from a branch, and
assignments.py makes `x.data = y` safe under a transform.
"""
