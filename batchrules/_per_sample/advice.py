"""Warnings about calls that work, but probably do not compute what was meant."""

from batchrules._control_flow.hints import Hints
from batchrules._core.autograd import has_gradient_hooks
from batchrules._core.transforms import is_transformed
from batchrules._per_sample.inputs import Params


def check_params(name: str, params: Params, hints: Hints) -> None:
    trainable = [leaf.requires_grad for leaf in params.leaves]
    # Inside a transform, requires_grad tells only what that transform differentiates.
    if any(trainable) and not all(trainable) and not is_transformed():
        hints.warn_once(
            "frozen",
            f"{name}: params mixes trainable tensors with frozen ones, such as "
            f"{params.name(trainable.index(False))}. The frozen ones get gradients too, which "
            "count towards each norm. To leave them out, pass "
            "{k: p for k, p in model.named_parameters() if p.requires_grad}.",
        )
    hooked = [has_gradient_hooks(leaf) for leaf in params.leaves]
    if any(hooked):
        hints.warn_once(
            "hooks",
            f"{name}: {params.name(hooked.index(True))} has a gradient hook, which will not fire, "
            "because these gradients are returned and never accumulated. Apply it to the result, "
            "or call register_hook on the tensor that loss_fn is given.",
        )


def params_were_not_read(name: str, hints: Hints) -> None:
    hints.warn_once(
        "unread",
        f"{name}: no example's loss depends on params, so every gradient is zero. Does loss_fn "
        "call the model itself? Use torch.func.functional_call(model, params, ...).",
    )
