"""Fast, exact vmap batch rules for PyTorch. Importing this package turns them on."""

from batchrules import fallbacks
from batchrules._registry import disable, disabled, enable, is_enabled, rules

__all__ = ["disable", "disabled", "enable", "fallbacks", "is_enabled", "rules"]

enable()
