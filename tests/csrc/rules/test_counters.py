import pytest
import torch
from derivative_checks import rand
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close

FLOAT, COUNT = torch.zeros(()), torch.tensor(0)
TRANSFORMS = {
    "grad": grad,
    "jacrev": jacrev,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x,))[1],
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacrev of jacfwd": lambda f: jacrev(jacfwd(f)),
}


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_batch_norm_in_train_mode_updates_its_statistics_once(name, momentum):
    norm, plain = (nn.BatchNorm1d(2, momentum=momentum).double() for _ in range(2))
    x, transform = rand(4, 2), TRANSFORMS[name]
    by_hand = lambda x: (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()
    actual = transform(lambda x: norm(x).sin().sum())(x)
    assert_close(actual, transform(lambda x: by_hand(x).sin().sum())(x))
    plain(x)
    assert_close(norm.state_dict(), plain.state_dict())


@pytest.mark.parametrize("write", [lambda x: FLOAT.add_(x), lambda x: COUNT.add_(x.long())])
def test_any_other_write_to_a_captured_tensor_is_still_refused(write):
    with pytest.raises(RuntimeError, match="would mutate a captured Tensor"):
        grad(lambda x: write(x) * x)(torch.ones(()))
