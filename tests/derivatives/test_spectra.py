import pytest
import torch
from derivative_checks import assert_derivatives, rand, tensor
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.linalg import eigh, eigvalsh, svd, svdvals
from torch.testing import assert_close

WITH_A_TANGENT = {
    "hessian": hessian,
    "forward twice": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
}
second_order = pytest.mark.parametrize("second", WITH_A_TANGENT.values(), ids=WITH_A_TANGENT)


def rotation(rows, columns, dtype=torch.double):
    return torch.linalg.qr(rand(rows, columns, dtype=dtype)).Q


def hermitian(values, dtype=torch.double):
    basis = rotation(len(values), len(values), dtype)
    return basis * tensor(values) @ basis.mH


def by_values(a):
    values = eigvalsh((a + a.mH) / 2)
    return values.exp().sum(-1) * values.square().sum(-1)


def by_products(a):
    a = (a + a.mH) / 2
    return (a.matrix_exp().diagonal(0, -2, -1).sum(-1) * (a * a.conj()).sum((-2, -1))).real


def test_eigh_has_its_derivatives():
    def fn(a):
        values, vectors = eigh(a + a.mH)
        return values, vectors.abs()

    assert_derivatives(fn, rand(2, 3, 3))


@second_order
@pytest.mark.parametrize("values", [[1, 1, 2], [0, 0, 0], [-1, -1, 0.5, 2, 2]], ids=str)
@pytest.mark.parametrize("exactly", [False, True])
def test_a_symmetric_function_of_repeated_eigenvalues_has_its_hessian(second, values, exactly):
    a = tensor(values).diag() if exactly else hermitian(values)
    assert_close(second(by_values)(a), jacrev(jacrev(by_products))(a))


@second_order
def test_a_complex_matrix_with_repeated_eigenvalues_has_its_hessian(second):
    parts = torch.view_as_real(hermitian([1, 1, 2], torch.cdouble))
    of_parts = lambda f: lambda x: f(torch.complex(x[..., 0], x[..., 1]))
    assert_close(second(of_parts(by_values))(parts), jacrev(jacrev(of_parts(by_products)))(parts))


@second_order
@pytest.mark.parametrize("values", [[1, 1, 1], [3, 3, 1], [2, 2, 0]], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 5)], ids=str)
@pytest.mark.parametrize("spectrum", [svdvals, lambda a: svd(a).S], ids=["svdvals", "svd"])
def test_a_symmetric_function_of_repeated_singular_values_has_its_hessian(
    second, values, shape, spectrum
):
    a = rotation(shape[0], 3) * tensor(values) @ rotation(shape[1], 3).T
    expected = jacrev(jacrev(lambda a: (a.T @ a).square().sum()))(a)
    assert_close(second(lambda a: spectrum(a).pow(4).sum())(a), expected)


def test_only_some_examples_may_repeat_values_with_vmap_at_any_depth():
    batch = torch.stack([hermitian(x) for x in ([1, 1, 2], [0, 1, 2], [1, 2, 2])])
    v = rand(3, 3, 3)
    expected = jvp(grad(lambda a: by_products(a).sum()), (batch,), (v,))
    assert_close(vmap(lambda a, v: jvp(grad(by_values), (a,), (v,)))(batch, v), expected)
    assert_close(jvp(grad(lambda a: vmap(by_values)(a).sum()), (batch,), (v,)), expected)
    moved = batch.movedim(0, 2), v.movedim(0, 2)
    assert_close(jvp(vmap(grad(by_values), 2), moved[:1], moved[1:]), expected)


def test_training_through_jvp_has_the_gradient():
    a, v = hermitian([1, 1, 2]).requires_grad_(), rand(3, 3)
    found, expected = (jvp(f, (a,), (v,))[1] for f in (by_values, by_products))
    assert_close(*(torch.autograd.grad(x, a) for x in (found, expected)))


def test_a_value_that_stands_alone_has_its_derivatives_beside_repeated_ones():
    assert_derivatives(lambda a: eigvalsh(a + a.T)[-1], hermitian([0, 0, 0, 2]))


def test_reverse_mode_still_serves_small_values_whose_gradients_differ():
    a = tensor([1e-15, 3e-15, 1]).diag()
    found = jacrev(jacrev(lambda a: eigvalsh((a + a.T) / 2).log().sum()))(a)
    assert_close(found[0, 1, 0, 1].item(), -0.5 / (1e-15 * 3e-15))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jacrev(jacrev(f)),
        lambda f: jacfwd(hessian(f)),
        lambda f: jacfwd(jacfwd(jacfwd(f))),
    ],
    ids=["reverse twice", "third", "forward three times"],
)
@pytest.mark.parametrize("f", [by_values, lambda a: svdvals(a).log().sum()], ids=["eigh", "svd"])
def test_other_derivatives_of_repeated_values_are_refused(transform, f):
    with pytest.raises(RuntimeError, match=r"two values are equal.*torch\.func\.hessian"):
        transform(f)(hermitian([1, 1, 2]))


def rotated(values, shape, exactly):
    middle = torch.zeros(shape, dtype=torch.double).diagonal_scatter(tensor(values))
    if exactly:
        return middle
    return rotation(shape[0], shape[0]) @ middle @ rotation(shape[1], shape[1])


@pytest.mark.parametrize("values", [[3, 1, 1], [3, 0, 0], [3, 1, 0]], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 4)], ids=str)
def test_the_spectral_norm_has_its_derivatives_beside_exact_repeats_and_zeros(values, shape):
    a, norm = rotated(values, shape, exactly=True), lambda a: torch.linalg.matrix_norm(a, 2)
    steps = 1e-6 * torch.eye(a.numel(), dtype=a.dtype).view(-1, *shape)
    expected = torch.stack([(grad(norm)(a + h) - grad(norm)(a - h)) / 2e-6 for h in steps])
    for second in (*WITH_A_TANGENT.values(), lambda f: jacrev(jacrev(f))):
        assert_close(second(norm)(a).view_as(expected), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("values", [[3, 0, 0], [0, 0, 0], [2, 1, 0]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_even_function_of_singular_values_that_are_zero_has_its_hessian(values, dtype):
    a = rotated(values, (4, 3), exactly=True).to(dtype)
    expected = 2 * torch.eye(12, dtype=dtype).view(4, 3, 4, 3)
    for second in (*WITH_A_TANGENT.values(), lambda f: jacrev(jacrev(f))):
        assert_close(second(lambda a: svdvals(a).square().sum())(a), expected)


# At an exact repeat, the reference, torch's plain gradient, is NaN.
nearly_repeated = pytest.mark.parametrize("values", [[3, 1, 1 + 5e-15], [3, 0, 5e-15]], ids=str)


@nearly_repeated
@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_an_eigenvector_that_stands_alone_has_its_derivatives(values, dtype):
    assert_derivatives(lambda a: eigh(a + a.mH)[1][:, -1].abs(), hermitian(values, dtype))


@nearly_repeated
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 3), torch.double), ((4, 3), torch.cdouble), ((3, 4), torch.cdouble)]
)
def test_singular_vectors_that_stand_alone_have_their_derivatives(values, shape, dtype):
    def best_of_rank_one(a):
        u, s, vh = svd(a, full_matrices=shape[0] == 4)
        return u[:, :1] * s[0] @ vh[:1]

    a = rotation(shape[0], 3, dtype) * tensor(values) @ rotation(shape[1], 3, dtype).mH
    assert_derivatives(best_of_rank_one, a)


@pytest.mark.parametrize("a", [torch.zeros(3, 3), 3 * torch.eye(3)], ids=["zero", "a minimum"])
def test_reverse_mode_refuses_exact_repeats_whatever_their_gradient(a):
    f = lambda a: (eigvalsh(a).exp() - torch.tensor(3.0).double().exp()).square().sum()
    with pytest.raises(RuntimeError, match="two values are equal"):
        jacrev(jacrev(f))(a.double())


@pytest.mark.parametrize(
    "f",
    [by_values, lambda a: svdvals(a).log().sum(), lambda a: eigh(a)[1][0, -1].square()],
    ids=["eigh", "svd", "a vector"],
)
def test_backward_through_grad_is_refused_at_repeats_but_not_through_the_value(f):
    batch = torch.stack([hermitian([1, 1, 2]), hermitian([1, 2, 3])]).requires_grad_()
    grads, values = vmap(torch.func.grad_and_value(f))(batch)
    assert_close(grads, torch.autograd.grad(values.sum(), batch, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="two values are equal"):
        grads.square().sum().backward()


@pytest.mark.parametrize("values", [[2, 2, 2], [3, 2, 1]], ids=str)
def test_backward_through_the_nuclear_norms_gradient_is_right(values):
    a, v = rotated(values, (4, 3), exactly=False), rand(4, 3)
    slope = grad(lambda a: torch.linalg.matrix_norm(a, "nuc"))
    expected = (slope(a + 1e-6 * v) - slope(a - 1e-6 * v)) / 2e-6
    (found,) = torch.autograd.grad(slope(a.requires_grad_()), a, v)
    assert_close(found, expected)


def along(f, v):
    return lambda a: jvp(grad(f), (a,), (v,))[1]


def fourth_powers(a):
    return svdvals(a).pow(4).sum()


@pytest.mark.parametrize(
    ("f", "reference"),
    [(by_values, by_products), (fourth_powers, lambda a: (a.T @ a).square().sum())],
    ids=["eigh", "svd"],
)
def test_a_graph_that_was_traced_at_distinct_values_is_right_at_repeated_ones(f, reference):
    ordinary, v = hermitian([1, 2, 3]), rand(3, 3)
    graph = make_fx(along(f, v))(ordinary)
    for a in (ordinary, hermitian([1, 1, 2]), tensor([2, 2, 2]).diag()):
        assert_close(graph(a), torch.autograd.functional.hvp(reference, a, v)[1])


def test_a_compiled_hessian_is_right_at_repeated_values():
    a = hermitian([1, 1, 2])
    compiled = torch.compile(hessian(by_values), backend="aot_eager", fullgraph=True)
    assert_close(compiled(a), torch.autograd.functional.hessian(by_products, a))


def test_a_traced_graph_refuses_repeated_values_when_it_runs():
    twice, ordinary = grad(lambda a: grad(fourth_powers)(a).sum()), hermitian([1, 2, 3])
    graph = make_fx(twice)(ordinary)
    assert_close(graph(ordinary), twice(ordinary))
    with pytest.raises(RuntimeError, match="two values are equal"):
        graph(hermitian([1, 1, 2]))


def test_a_compiled_gradient_at_repeated_values_is_refused_only_by_backward():
    a = hermitian([1, 1, 2]).requires_grad_()
    found = torch.compile(grad(fourth_powers), backend="aot_eager", fullgraph=True)(a)
    assert_close(found, 4 * a @ a @ a)
    with pytest.raises(RuntimeError, match="two values are equal"):
        found.sum().backward()


def test_an_example_does_not_depend_on_whether_another_repeats_values():
    product = along(lambda a: eigvalsh(a).exp().sum(), rand(3, 3))  # not a symmetric tangent
    batch = torch.stack([hermitian([1, 2, 3]), hermitian([1, 1, 2])])
    assert_close(vmap(product)(batch)[0], product(batch[0]))


@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble])
def test_eig_has_its_derivatives(dtype):
    def fn(a):
        values, vectors = torch.linalg.eig(a)
        return values, vectors.abs()

    assert_derivatives(fn, rand(2, 3, 3, dtype=dtype))
