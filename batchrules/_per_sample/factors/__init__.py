"""Per-sample gradients of weights, kept as the factors of which they are products.

One example's gradient of a linear layer's weight is `Gᵀ A`, from its T rows of output gradient and
of input. Its norm, its inner products and the clipped sum of a batch all follow from `G` and `A`.

graph.py runs the backward pass that keeps them. uses.py and penalties.py know the ops that have
factors, and places.py says which part of a parameter each one uses. The rest do the arithmetic.
"""
