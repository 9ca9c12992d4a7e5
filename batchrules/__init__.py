"""Fast, exact vmap batch rules for PyTorch. Importing this package turns them on."""

from batchrules import fallbacks, testing
from batchrules._audit import audit
from batchrules._control_flow.vmap import vmap
from batchrules._ctc import CTCLoss, ctc_loss
from batchrules._per_sample import clipped_grad, per_sample_grad
from batchrules._registry import disable, disabled, enable, is_enabled, rules

__all__ = [
    "CTCLoss",
    "audit",
    "clipped_grad",
    "ctc_loss",
    "disable",
    "disabled",
    "enable",
    "fallbacks",
    "is_enabled",
    "per_sample_grad",
    "rules",
    "testing",
    "vmap",
]

enable()
