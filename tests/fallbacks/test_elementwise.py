import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import batchrules
from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.5


@pytest.mark.parametrize(
    "name",
    """eq_ ne_ ge_ gt_ le_ lt_ greater_ less_equal_ floor_divide_ fmod_ remainder_ xlogy_
    float_power_ pow_ subtract_ clip_""".split(),  # noqa: SIM905
)
def test_an_in_place_op_takes_a_tensor_or_a_number(name):
    assert_vmap_matches_loop(lambda x, y: getattr(x, name)(y), rand(2, 3), rand(3))
    assert_vmap_matches_loop(lambda x: getattr(x, name)(0.8), rand(3))


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (torch.special.log_ndtr, [(2, 3)]),
        (lambda x: torch.special.legendre_polynomial_p(x, 3), [(3,)]),
        (lambda n: torch.special.laguerre_polynomial_l(0.3, n * 4), [(3,)]),
        (lambda x, a, b: x.addcmul_(a, b, value=2), [(2, 3), (3,), ()]),
        (torch.Tensor.lerp_, [(2, 3), (2, 1), (3,)]),
        (lambda x: aten.gelu_(x, approximate="tanh"), [(3,)]),
        (lambda x: x.polygamma_(1), [(3,)]),
        (lambda x, y: torch.conj_physical(torch.complex(x, y)), [(3,), (3,)]),
        (lambda x, y: torch.isclose(x, y, atol=0.2), [(2, 3), (3,)]),
        (aten.mish_backward, [(3,), (3,)]),
        (aten._standard_gamma_grad, [(3,), (3,)]),
        (lambda x, a, b: aten._dirichlet_grad(x / 2, a, b + 2), [(3,), (3,), (3,)]),
        (lambda x: aten.zero(x.detach()), [(3,)]),
        (aten.fill, [(2, 3), ()]),
        (lambda x, y: aten.copy(x.detach().float(), y.detach()), [(2, 3), (3,)]),
        (lambda x, m, v: x.masked_fill(m > 1, v), [(3,), (2, 3), ()]),
        (lambda x, m, v: x.masked_fill_(m > 1, v), [(2, 3), (3,), ()]),
        (F.rrelu, [(3,)]),
    ],
)
def test_an_elementwise_op_matches_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_rrelu_draws_its_slopes_as_randomness_says(randomness, inplace):
    fn = lambda x: F.rrelu(x.clone(), 0.1, 0.3, training=True, inplace=inplace).sum()
    xs = torch.tensor([-2.0] * 500 + [3.0]).expand(2, -1)
    slopes = vmap(grad(fn), randomness=randomness)(xs)
    assert slopes[:, -1].tolist() == [1, 1]
    assert 0.1 <= slopes[:, :-1].min() < 0.11 and 0.29 < slopes[:, :-1].max() <= 0.3
    assert slopes[0].equal(slopes[1]) == (randomness == "same")


def test_rrelu_in_training_is_a_random_op():
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda x: F.rrelu(x, training=True))(rand(2, 3))


def test_rrelu_without_vmap_draws_stocks_numbers():
    def slopes():
        torch.manual_seed(0)
        return grad(lambda x: F.rrelu(x, training=True).sum())(torch.linspace(1, -1, 9))

    with batchrules.disabled():
        expected = slopes()
    assert slopes().equal(expected)


@pytest.mark.filterwarnings("ignore:An output with one or more elements")  # from stock's prelu
def test_prelu_matches_the_loop():
    assert_vmap_matches_loop(torch.prelu, rand(2, 3, 4) - 1, rand(3) - 1)
    assert_vmap_matches_loop(torch.prelu, -rand(), rand())


def test_a_number_may_be_copied_under_functionalize():
    def f(x):
        y = x.clone()
        y[1:].copy_(0.1)
        return y

    xs = rand(2, 3)
    assert torch.equal(vmap(torch.func.functionalize(f))(xs), torch.stack([f(x) for x in xs]))


@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_filling_with_a_tensor_matches_the_loop(shape):
    x, value = torch.randn(shape, dtype=torch.float64), torch.randn((), dtype=torch.float64)
    assert_vmap_matches_loop(lambda x, value: (x * value).fill_(value), x, value)


def test_a_broadcast_result_can_be_viewed_though_a_batch_of_one_is_the_last_dim():
    x, n = torch.rand(4, 1, 5), torch.randint(4, (1, 3, 5, 1)).movedim(3, 2)
    f = lambda x, n: torch.special.chebyshev_polynomial_t(x, n).view(-1)
    torch.testing.assert_close(torch.vmap(f, (None, 2))(x, n.contiguous())[0], f(x, n[:, :, 0]))
