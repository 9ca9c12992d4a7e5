import pytest
import torch
from torch.func import vmap
from view_checks import rand


@pytest.mark.parametrize("in_dim", [0, 1, 2])
def test_as_strided_scatter_takes_the_strides_that_an_example_reports(in_dim):
    def fn(x):
        diagonal = (x.stride(0) + x.stride(1),)
        return x.as_strided_scatter(
            x[0, :2].sin(), (2,), diagonal, x.storage_offset() + x.stride(1)
        )

    xs = rand(5, 3, 4)
    actual = vmap(fn, in_dim)(xs.movedim(0, in_dim).contiguous())
    assert actual.equal(torch.stack([fn(x.clone()) for x in xs]))


def test_as_strided_scatter_takes_the_strides_of_a_sliced_batch():
    fn = lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (2 * x.stride(0),))
    xs = rand(4, 5)[:, :3]
    assert vmap(fn, 1)(xs).equal(torch.stack([fn(x.clone()) for x in xs.T]))


def test_as_strided_scatter_works_in_chunks():
    fn = lambda x: x.as_strided_scatter(x[:2].sin(), (2,), (2,), 1)
    xs = rand(5, 4)
    assert vmap(fn, chunk_size=2)(xs).equal(torch.stack([fn(x.clone()) for x in xs]))


def test_as_strided_scatter_never_writes_to_the_next_example():
    with pytest.raises(RuntimeError, match="writes outside its example"):
        vmap(lambda x: x.as_strided_scatter(x[:2], (2,), (1,), 3))(rand(3, 4))


def test_as_strided_refuses_strides_that_reach_another_example():
    windows = lambda x: x.as_strided((3, 2), (1, 1))
    xs = rand(4, 5)
    with pytest.raises(RuntimeError, match="would reach other examples"):
        vmap(windows, 1)(xs)
    assert vmap(lambda x: windows(x.contiguous()), 1)(xs).equal(xs.T.unfold(1, 2, 1))


BATCHES = {
    "middle": lambda: rand(3, 5, 3).movedim(1, 0),
    "last": lambda: rand(3, 3, 2).movedim(2, 0),
    "sliced": lambda: rand(3, 5, 8)[:, :4, 1:7:2].movedim(1, 0),
    "overlapping": lambda: rand(3, 7).unfold(1, 3, 2).movedim(1, 0),
}


@pytest.mark.parametrize("layout", BATCHES)
def test_an_antidiagonal_of_interleaved_examples_is_read_and_written(layout):
    def antidiagonal(x):
        return (3,), (x.stride(0) - x.stride(1),), x.storage_offset() + 2 * x.stride(1)

    xs = BATCHES[layout]()
    assert vmap(lambda x: x.as_strided(*antidiagonal(x)))(xs).equal(xs.flip(2).diagonal(0, 1, 2))
    if layout != "overlapping":
        cleared = vmap(lambda x: x.as_strided_scatter(x.new_zeros(3), *antidiagonal(x)))(xs)
        assert cleared.equal(xs * (1 - torch.eye(3).flip(1)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.as_strided((3, 2), (2, 1)),
        lambda x: x[2:].as_strided((2, 2), (1, 1)),
        lambda x: torch.stft(x, 4, window=torch.ones(4), center=False, return_complex=True).real,
    ],
    ids=["as_strided", "with an offset", "stft"],
)
@pytest.mark.parametrize("batch", [(3,), (2, 3)], ids=["one vmap", "two"])
def test_examples_that_share_memory_get_their_own_gradients(f, batch):
    for _ in batch:
        f = torch.vmap(f)
    xs = torch.randn(8).expand(*batch, 8)
    weights = torch.randn_like(f(xs))
    loss = lambda xs: (f(xs) * weights).sum()
    expected = torch.func.grad(loss)(xs.contiguous())
    torch.testing.assert_close(torch.func.grad(loss)(xs), expected)
    torch.testing.assert_close(torch.autograd.grad(loss(xs.requires_grad_()), xs)[0], expected)
