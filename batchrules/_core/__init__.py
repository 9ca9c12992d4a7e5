"""Access to functorch's internals."""
