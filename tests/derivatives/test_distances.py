import pytest
import torch
import torch.nn.functional as F
from derivative_checks import assert_derivatives, rand
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, torch.inf])
def test_distances_have_their_derivatives(p):
    assert_derivatives(
        lambda x, y: (torch.cdist(x, y, p), F.pdist(y, p)), rand(2, 3, 2), rand(4, 2)
    )


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_a_points_distance_from_itself_adds_nothing_to_the_hessian(mode):
    x, (i, j) = rand(4, 3), torch.triu_indices(4, 4, 1)
    expected = torch.autograd.functional.hessian(lambda x: 2 * (x[i] - x[j]).norm(dim=1).sum(), x)
    assert_close(hessian(lambda x: torch.cdist(x, x, compute_mode=mode).sum())(x), expected)


WITH_A_TANGENT = {
    "hessian": hessian,
    "forward twice": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
}
second_order = pytest.mark.parametrize("second", WITH_A_TANGENT.values(), ids=WITH_A_TANGENT)

# Each gives the distances between all pairs of rows, or in the case of pdist, half of them.
DISTANCES = {
    "cdist": lambda x: torch.cdist(x, x),
    "cdist by products": lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
    "pdist": F.pdist,
    "norm": lambda x: (x[:, None] - x).norm(dim=-1),
    "pairwise_distance": lambda x: F.pairwise_distance(x[:, None], x, eps=0),
    "dist": lambda x: torch.stack([torch.dist(a, b) for a in x for b in x]),
}
OF_TORCH = "cdist", "cdist by products", "pdist"


def with_a_duplicate():
    return rand(2, 3)[[0, 1, 0]]


def gaussian(name):
    return lambda x: (-DISTANCES[name](x).square()).exp().mean().sin()


def without_roots(name):
    def f(x):
        squares = (x[:, None] - x).square().sum(-1)
        i, j = torch.triu_indices(len(x), len(x), 1)
        return (-(squares[i, j] if name == "pdist" else squares)).exp().mean().sin()

    return f


@second_order
@pytest.mark.parametrize("name", DISTANCES)
def test_a_kernel_has_its_hessian_at_equal_points(second, name):
    x = with_a_duplicate()
    expected = torch.autograd.functional.hessian(without_roots(name), x)
    assert_close(second(gaussian(name))(x), expected)


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_a_matern_kernels_mixed_derivative_trains_its_length_scales(mode):
    x, scales = rand(4, 1, 3), (torch.rand(3).double() + 0.5).requires_grad_()

    def matern(a, b):
        d = 3**0.5 * torch.cdist(a / scales, b / scales, compute_mode=mode)
        return ((1 + d) * (-d).exp()).sum()

    found = vmap(jacfwd(grad(matern), 1))(x, x).view(4, 3, 3)
    expected, weights = (3 / scales.square()).diag().expand(4, 3, 3), rand(4, 3, 3)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, scales, weights) for y in (found, expected)))


@pytest.mark.parametrize("name", ["cdist", "cdist by products", "norm"])
def test_a_graph_that_was_traced_at_distinct_points_is_right_at_equal_ones(name):
    x, v = with_a_duplicate(), rand(3, 3)
    graph = make_fx(lambda x: jvp(grad(gaussian(name)), (x,), (v,))[1])(rand(3, 3))
    assert_close(graph(x), torch.autograd.functional.hvp(without_roots(name), x, v)[1])


def test_forward_mode_inside_grad_is_right_at_equal_points():
    x, v = with_a_duplicate(), rand(3, 3)

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(gaussian("cdist")(forward_ad.make_dual(x, v))).tangent

    assert_close(grad(tangent)(x), torch.autograd.functional.hvp(without_roots("cdist"), x, v)[1])


@pytest.mark.parametrize("name", DISTANCES)
def test_a_tangent_leaves_the_gradient_at_a_kink_alone(name):
    x, total = with_a_duplicate(), lambda x: DISTANCES[name](x).sum()
    expected = torch.autograd.functional.jacobian(total, x)
    assert_close(jvp(grad(total), (x,), (rand(3, 3),))[0], expected)


@pytest.mark.parametrize("name", OF_TORCH)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jacrev(jacrev(f)),
        lambda f: jacfwd(hessian(f)),
        lambda f: jacrev(jacrev(jacrev(f))),
    ],
    ids=["reverse twice", "third", "reverse three times"],
)
def test_other_derivatives_refuse_to_part_equal_points_but_not_a_point_from_itself(name, transform):
    x = rand(3, 3)
    assert_close(transform(gaussian(name))(x), transform(without_roots(name))(x))
    with pytest.raises(RuntimeError, match=r"a distance or a norm is 0.*torch\.func\.hessian"):
        transform(gaussian(name))(with_a_duplicate())


@pytest.mark.parametrize("name", OF_TORCH)
def test_reverse_mode_serves_duplicates_that_move_together(name):
    x, w = with_a_duplicate(), rand(3)
    expected = torch.autograd.functional.hessian(lambda w: without_roots(name)(x * w), w)
    assert_close(jacrev(jacrev(lambda w: gaussian(name)(x * w)))(w), expected)


@second_order
@pytest.mark.parametrize("std", [lambda x: x.std(1), lambda x: torch.std_mean(x, 1)[0]])
def test_the_square_of_a_standard_deviation_has_its_hessian_in_a_constant_row(second, std):
    x = torch.stack([rand(3), torch.full((3,), 0.1, dtype=torch.double)])
    expected = torch.autograd.functional.hessian(lambda x: x.var(1).sum(), x)
    assert_close(second(lambda x: std(x).square().sum())(x), expected)


@second_order
def test_a_row_of_padding_adds_nothing_to_the_hessian_of_normalize(second):
    x, w = torch.cat([rand(2, 3), 0 * rand(1, 3)]), rand(3)
    f = lambda x: lambda w: F.normalize(x * w).sin().sum()
    assert_close(second(f(x))(w), torch.autograd.functional.hessian(f(x[:2]), w))
