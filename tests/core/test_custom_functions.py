import pytest
import torch
from torch.func import jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close


def function(forward, setup_context, tangent, backward=None):
    methods = {
        "forward": forward,
        "setup_context": setup_context,
        "jvp": tangent,
        "backward": backward,
    }
    methods = {name: staticmethod(method) for name, method in methods.items()}
    return type("Custom", (torch.autograd.Function,), {"generate_vmap_rule": True, **methods}).apply


def save(pick):
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(saved := pick(*inputs, output))
        ctx.save_for_forward(saved)

    return setup_context


def scaling(forward, pick, slope):
    times_slope = lambda ctx, x: x * slope(*ctx.saved_tensors)
    return function(forward, save(pick), times_slope, times_slope)


SIN = scaling(lambda x: x.sin(), lambda x, y: x, torch.cos)
EXP = scaling(lambda x: x.exp(), lambda x, y: y, lambda y: y)
SELF_CALLING = scaling(lambda x: x.exp(), lambda x, y: x, lambda x: SELF_CALLING(x))
CASES = {"input": (SIN, torch.sin), "result": (EXP, torch.exp), "itself": (SELF_CALLING, torch.exp)}
NESTINGS = {
    "twice": lambda f: jacfwd(jacfwd(f)),
    "three times": lambda f: jacfwd(jacfwd(jacfwd(f))),
    "reverse between": lambda f: jacfwd(jacrev(jacfwd(f))),
    "reverse outside": lambda f: jacrev(jacfwd(jacfwd(f))),
    "vmap outside": lambda f: vmap(jacfwd(jacfwd(f))),
    "vmap inside": lambda f: jacfwd(jacfwd(vmap(f))),
    "outer alone": lambda f: jacfwd(lambda x: jvp(lambda y: y * f(x), (x,), (x,))[1]),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("case", CASES)
def test_nested_forward_mode_equals_that_of_the_ops(case, nesting):
    x = torch.randn(2, dtype=torch.double)
    assert_close(*(NESTINGS[nesting](lambda x, f=f: f(x * x))(x) for f in CASES[case]))


def test_what_setup_context_computes_and_keeps_is_differentiated():
    keep = lambda ctx, inputs, output: setattr(ctx, "kept", [inputs[0].cos()])
    sin = function(lambda x: x.sin(), keep, lambda ctx, tangent: tangent * ctx.kept[0])
    x = torch.tensor(0.7)
    assert_close(jacfwd(jacfwd(sin))(x), -x.sin())
