"""What works on stock with torch's other tools still works with our ops and rules."""

import pytest
import torch
import torch.nn.functional as F
from layer_checks import randn
from loop_checks import looped
from torch.func import vmap
from torch.testing import assert_close
from version_marks import needs_torchscript

GRU = randn(1, 3, 3), [randn(9, 4), randn(9, 3)], False, 1, 0.0, False, False, False
TARGETS = torch.tensor([[1], [2], [1]])

# Each takes a (2, 3, 4) example.
OWN_NODES = {
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, scale=0.3),
    "ctc": lambda x: F.ctc_loss(x.log_softmax(-1), TARGETS, [2] * 3, [1] * 3),
    "gru": lambda x: torch.gru(x, *GRU)[0],
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.cos()),
}
PYTHON_RULES = {
    "attention, unfused": lambda x: F.scaled_dot_product_attention(x, x, x),
    "take": lambda x: x.take(x.flatten(1).argmax(1)),
    "index_fill": lambda x: x.index_fill(2, x[0].argmax(1), x.sum()),
    "smoothed loss": lambda x: F.cross_entropy(x[0], x[1].argmax(1), label_smoothing=0.1),
    "global pooling": lambda x: F.adaptive_avg_pool1d(x, 1),
    "view_copy": lambda x: torch.view_copy(x, torch.long),
    "pdist": lambda x: F.pdist(x[0]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_NODES)
def test_compiled_autograd_gives_the_loops_gradient_and_reuses_its_graph_safely(name):
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for batch in (2, 2, 5):
            x = randn(batch, 2, 3, 4).requires_grad_()
            backward(vmap(OWN_NODES[name])(x).sin().sum())
            with torch._dynamo.config.patch(compiled_autograd=False):
                (expected,) = torch.autograd.grad(looped(OWN_NODES[name])(x).sin().sum(), x)
            assert_close(x.grad, expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OWN_NODES | PYTHON_RULES)
@needs_torchscript
def test_a_jit_trace_gives_the_loops_result_on_other_values(name):
    f = (OWN_NODES | PYTHON_RULES)[name]
    traced = torch.jit.trace(lambda x: vmap(f)(x), randn(5, 2, 3, 4), check_trace=False)
    x = randn(5, 2, 3, 4)
    assert_close(traced(x), looped(f)(x))
