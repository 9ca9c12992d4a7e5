import pytest
import torch

from batchrules.testing._derivatives import DERIVATIVES, variants
from batchrules.testing._example import Example


def outcomes(fn, turn=0):
    example = Example(fn, (torch.rand(4, dtype=torch.float64) + 1,))
    return {
        variant: {name for name in DERIVATIVES if found.check(name).outcome != "ok"}
        for variant, found in variants(example, turn)
    }


def test_a_right_op_passes_as_given_and_with_a_special_value():
    assert outcomes(torch.sin) == {"as given": set(), "with zeros in args[0]": set()}


@pytest.mark.parametrize(
    ("slope", "failing"),
    [
        (lambda x: x.cos() * 1.01, {"jvp", "jacfwd_jacfwd", "jacfwd_jacrev", "jacrev_jacfwd"}),
        (lambda x: x.detach().cos(), {"jacfwd_jacfwd", "jacrev_jacfwd"}),
    ],
)
def test_a_wrong_tangent_fails_the_checks_that_use_it(slope, failing):
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0].cos())
        jvp = staticmethod(lambda ctx, tangent: tangent * slope(*ctx.saved_tensors))

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    assert outcomes(Sine.apply)["as given"] == failing


def test_a_kink_is_not_checked():
    assert list(outcomes(torch.abs)) == ["as given"]
