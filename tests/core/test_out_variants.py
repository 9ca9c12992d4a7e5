import pytest
import torch
import torch.nn.functional as F
from layer_checks import randn
from torch.testing import assert_close

import batchrules
from batchrules._core import schemas

lookup = pytest.importorskip("torch._library._out_variant", reason="this torch has no such lookup")
OPS = [x for x in schemas.all_names() if x.startswith("batchrules::") and "." not in x]


def test_torch_finds_the_out_variant_of_every_op():
    assert len(OPS) > 20
    for name in OPS:
        assert lookup.to_out_variant(schemas.find(name)) is schemas.find(f"{name}.out")


@pytest.mark.slow
def test_inductor_takes_dynamic_shapes_and_unused_results_and_leaves_the_lookup_working():
    def f(x, targets, lengths):
        attended = torch.vmap(lambda q: F.scaled_dot_product_attention(q, q, q))(x[:, None, None])
        return batchrules.ctc_loss(attended[:, 0, 0].transpose(0, 1), targets, *lengths)

    torch.compiler.reset()
    args = randn(3, 5, 4), torch.tensor([[1], [2], [3]]), torch.tensor([[5, 4, 3], [1, 1, 1]])
    assert_close(torch.compile(f, fullgraph=True, dynamic=True)(*args), f(*args))
    op = torch.ops.batchrules.ctc_loss
    assert lookup.to_out_variant(op.default) is op.out
