import torch
from torch import nn
from torch.testing import assert_close


def test_compile_takes_flatten_parameters_in_one_graph():
    layer, x = nn.GRU(2, 2), torch.randn(1, 2)

    def f(x):
        layer.flatten_parameters()
        return layer(x)[0]

    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(torch.compile(f, backend="eager", fullgraph=True)(x), f(x))
