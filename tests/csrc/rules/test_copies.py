import pytest
import torch
from torch.func import vmap
from view_checks import rand

from batchrules.testing import assert_vmap_matches_loop


def test_roll_leaves_each_scalar_where_it_is():
    assert vmap(lambda x: x.roll(1))(torch.tensor([1, 2, 3])).tolist() == [1, 2, 3]
    assert_vmap_matches_loop(lambda x: x.roll(1), rand())
    assert_vmap_matches_loop(lambda x: x.roll(1), rand(2, 3))


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [((2, 3, 4, 5), torch.channels_last), ((2, 3, 2, 4, 2), torch.channels_last_3d)],
)
@pytest.mark.parametrize("copy", [torch.Tensor.clone, torch.Tensor.float])
def test_channels_last_is_the_layout_of_each_example(shape, memory_format, copy):
    xs = rand(3, *shape)
    result = vmap(lambda x: copy(x, memory_format=memory_format))(xs)
    assert result.equal(copy(xs))
    assert result[1].is_contiguous(memory_format=memory_format)
    with pytest.raises(RuntimeError, match="required rank"):
        vmap(lambda x: copy(x, memory_format=memory_format))(xs[0])


@pytest.mark.parametrize("in_dim", [0, 2])
@pytest.mark.parametrize("name", ["empty", "full", "ones", "zeros", "rand", "randn"])
def test_a_tensor_like_another_can_be_channels_last(name, in_dim):
    like, fill = getattr(torch, f"{name}_like"), [2] * (name == "full")
    fn = lambda x: like(x, *fill, memory_format=torch.channels_last)
    result = vmap(fn, in_dim, randomness="different")(rand(3, 2, 3, 4, 5))
    assert result.shape[1:] == ((2, 3, 4, 5) if in_dim == 0 else (3, 2, 4, 5))
    assert result[1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x, **options: torch.randint_like(x, 99, **options),
        lambda x, **options: torch.randint_like(x, 9, 99, **options),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_a_draw_like_a_tensor_follows_randomness_with_a_generator_too(draw, shared):
    xs = torch.zeros(4, 3, 5)

    def mapped(randomness, **options):
        f = lambda x: draw(xs[0] if shared else x, **options)
        return torch.vmap(f, in_dims=1, randomness=randomness)(xs)

    for randomness in "same", "different":
        torch.manual_seed(0)
        given = mapped(randomness, generator=torch.Generator().manual_seed(0))
        assert given.equal(mapped(randomness))
    with pytest.raises(RuntimeError, match="randomness error mode"):
        mapped("error", generator=torch.Generator())
