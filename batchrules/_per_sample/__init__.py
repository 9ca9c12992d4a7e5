"""Per-sample gradients in bounded memory."""

from batchrules._per_sample.functions import (
    ClippedGrad,
    clipped_grad,
    grad_dots,
    grad_norms,
    per_sample_grad,
)

__all__ = ["ClippedGrad", "clipped_grad", "grad_dots", "grad_norms", "per_sample_grad"]
