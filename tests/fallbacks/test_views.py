import pytest
import torch
from torch.func import functionalize, vmap
from torch.nn.utils.rnn import pad_sequence

from batchrules.testing import assert_vmap_matches_loop

aten = torch.ops.aten


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


VIEWS = {
    "alias": aten.alias,
    "conj": lambda x: x.to(torch.complex128).mul(1j).conj(),
    "detach": lambda x: x.detach(),
    "diagonal": lambda x: x.diagonal(1, 0, -1),
    "expand": lambda x: x.expand(2, -1, 3, -1),
    "narrow": lambda x: x.narrow(-1, -3, 2),
    "neg_view": aten._neg_view,
    "permute": lambda x: x.permute(2, 0, -2),
    "view": lambda x: x.view(3, 2, 2),
    "select": lambda x: x[..., -1],
    "slice": lambda x: x[-2:, :, 1::2],
    "split": lambda x: x.split(3, -1)[1],
    "split_with_sizes": lambda x: x.split([1, 2])[1],
    "squeeze": lambda x: x.squeeze(),
    "squeeze_dim": lambda x: x.squeeze(-2),
    "squeeze_dims": lambda x: x.squeeze((0, 1)),
    "t": lambda x: x[:, 0].t(),
    "transpose": lambda x: x.transpose(0, -1),
    "unbind": lambda x: x.unbind(-1)[2],
    "unfold": lambda x: x.unfold(-1, 2, 2),
    "unsqueeze": lambda x: x.unsqueeze(-2),
    "view_as_complex": lambda x: torch.view_as_complex(x.view(3, 2, 2)),
    "view_as_real": lambda x: torch.view_as_real(x.to(torch.complex128)),
    "view_dtype": lambda x: x.view(torch.int32),
}


@pytest.mark.parametrize("in_dim", [0, 2, 3])
@pytest.mark.parametrize("name", VIEWS)
def test_functionalization_can_read_and_write_through_any_view(name, in_dim, no_fallback):
    def fn(x):
        y = x.clone()
        view = VIEWS[name](y)
        before = view + 0
        if name != "expand":
            view.copy_(before.flip(-1))
        return before, y

    xs = rand(5, 3, 1, 4)
    batch = xs.movedim(0, in_dim).contiguous()
    actual = vmap(functionalize(fn, remove="mutations_and_views"), in_dim)(batch)
    expected = [torch.stack(column) for column in zip(*map(fn, xs), strict=True)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: torch.split_copy(x, 2, -1), [(2, 5)]),
        (lambda x: torch.slice_copy(x, 0, -2), [(3, 2)]),
        (lambda x: torch.select_copy(x, -1, 0), [(3,)]),
        (lambda x: torch.permute_copy(x, (1, 0)), [(2, 3)]),
        (lambda x: x.clone().squeeze_(), [(1, 3, 1, 2)]),
        (lambda x: x.clone().squeeze_(), [()]),
        (lambda x: torch.unbind_copy(x, -1), [(2, 3)]),
        (lambda x: x.view(torch.int64), [(2, 3)]),
        (lambda x: x.view(torch.int64), [()]),
        (lambda x: x.contiguous().view(torch.int16), [(2, 3)]),
        (lambda x: x.clone(memory_format=torch.contiguous_format).view(torch.complex128), [(3, 4)]),
        (torch.squeeze_copy, [(1, 3, 1)]),
        (torch.view_as_complex_copy, [(3, 2)]),
        (lambda x: aten._reshape_copy(x, [3, 2]), [(2, 3)]),
        (lambda x: torch.unsafe_split_with_sizes(x, [1, 2]), [(3,)]),
        (lambda x: x.tensor_split(torch.tensor([1, 3]), -1), [(2, 4)]),
        (lambda x: x.narrow(-1, torch.tensor(1), 2), [(2, 4)]),
        (lambda x: x.fill_diagonal_(7), [(3, 4)]),
        (lambda x: x.fill_diagonal_(7, wrap=True), [(7, 2)]),
        (lambda x: x.fill_diagonal_(7), [(2, 2, 2)]),
        (lambda x: x.diagflat(1), [(2, 2)]),
        (lambda x, y: torch.column_stack([x, y]), [(3,), (3, 2)]),
        (lambda x, y: torch._chunk_cat([x, y], 0, 2), [(3, 2), (4,)]),
        (lambda x, y: pad_sequence([x, y], padding_value=9), [(3, 2), (1, 2)]),
        (lambda x, y: pad_sequence([x, y], True, padding_side="left"), [(1,), (3,)]),
        (lambda x, s: x.as_strided_scatter(s, (2, 2), (1, 4), 1), [(3, 4), (2, 2)]),
        (lambda x, s: x.as_strided_scatter(s, (2,), (2,)), [(4,), (2,)]),
        (lambda x, s: x.as_strided_scatter(s, (), (), 0), [(), ()]),
    ],
)
def test_a_view_or_a_join_matches_the_loop(fn, shapes):
    assert_vmap_matches_loop(fn, *(rand(*shape) for shape in shapes))


def test_a_scalar_viewed_as_a_dtype_of_another_size_raises_as_in_the_loop():
    with pytest.raises(RuntimeError, match="cannot be 0"):
        vmap(lambda x: x.view(torch.int32))(rand(4))


def test_a_copy_shares_no_memory_with_its_input():
    xs = torch.zeros(2, 3)
    vmap(lambda x: torch.unsqueeze_copy(x, 0).add_(1))(xs)
    assert not xs.any()


@pytest.mark.parametrize(
    "blocks",
    [
        lambda: (rand(2, 3), rand(2), rand()),
        lambda: (rand(2, 1).float(), rand(), torch.tensor([1, 2])),
    ],
    ids=["any rank", "promotes"],
)
def test_block_diag_matches_the_loop(blocks):
    assert_vmap_matches_loop(torch.block_diag, *blocks())


def test_changing_strides_in_place_is_an_error():
    with pytest.raises(RuntimeError, match="Use as_strided"):
        vmap(lambda x: x.as_strided_((2,), (2,)))(torch.zeros(2, 4))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_torch_tensor_of_an_example_is_a_constant_copy():
    xs, product = rand(3, 2).requires_grad_(), lambda x: (torch.tensor(x) * x).sum()
    assert torch.autograd.grad(vmap(product)(xs).sum(), xs)[0].equal(xs)
    assert vmap(vmap(torch.func.grad(product)))(xs).equal(xs)
