import pytest
import torch
from torch import nn
from torch.func import functionalize, grad, jvp, vmap

TRANSFORMS = {
    "grad": grad,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x,)),
    "vmap(grad)": lambda f: lambda x: vmap(grad(f))(x[None]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_moving_an_outside_module_raises_and_leaves_it_whole(name):
    model, x = nn.Linear(3, 1).requires_grad_(False), torch.randn(3)
    expected = model(x)
    with pytest.raises(RuntimeError, match=r"module\.to.*batchrules\.per_sample_grad"):
        TRANSFORMS[name](lambda x: model.to(x.device)(x).sum())(x)
    assert model(x) == expected


@pytest.mark.parametrize("transform", [*TRANSFORMS.values(), functionalize])
def test_an_outside_tensor_may_take_the_data_of_another_alone(transform):
    state, ones = torch.zeros(3), torch.ones(3)
    assign = lambda pick: transform(lambda x: setattr(state, "data", pick(x)) or x.sum())
    with pytest.raises(RuntimeError, match=r"`tensor\.data = \.\.\.` cannot"):
        assign(lambda x: x * 2)(torch.ones(3))
    assign(lambda x: ones)(torch.ones(3))
    assert state.tolist() == [1, 1, 1]
