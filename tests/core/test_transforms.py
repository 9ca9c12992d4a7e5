import torch
from torch.func import functionalize, grad, jvp, vmap

from batchrules._core import transforms


def seen_under(transform, read, x):
    """Calls `read` on the argument of a function that `transform` wraps."""
    seen = []
    transform(lambda x: (seen.append(read(x)), x.sum())[1])(x)
    return seen[0]


def forward_mode(f):
    return lambda x: jvp(f, (x,), (torch.ones_like(x),))[1]


def test_unwrap_puts_the_batch_dims_first_from_the_outermost_in():
    x = torch.randn(2, 3, 4)
    plain, levels = seen_under(lambda f: vmap(vmap(grad(f), 1), 2), transforms.unwrap, x)
    assert levels == [1, 2] and plain.equal(x.permute(2, 1, 0))


def test_unwrap_sees_a_write_that_functionalize_has_put_off():
    def read(x):
        base = x.clone()
        view = base[0]
        base.add_(1)
        return transforms.unwrap(view)[0]

    assert seen_under(lambda f: vmap(functionalize(f)), read, torch.zeros(2, 3)).tolist() == [1, 1]


def test_inside_level_keeps_the_wrappers_of_the_outer_transforms():
    read = lambda x: [transforms.batch_levels(transforms.inside_level(x, n)) for n in range(4)]
    levels = seen_under(lambda f: vmap(grad(lambda x: vmap(f)(x).sum())), read, torch.ones(2, 3))
    assert levels == [set(), {1}, {1}, {1, 3}]


def test_either_mode_counts_as_a_derivative():
    read, x = transforms.batches_and_derivative, torch.ones(2, 3)
    assert seen_under(lambda f: vmap(vmap(f)), read, x) == (((2, 3), (1, 2)), 0)
    assert seen_under(lambda f: vmap(grad(f)), read, x) == (((1, 2),), 2)
    assert seen_under(lambda f: forward_mode(vmap(f)), read, x) == (((2, 2),), 1)


def test_the_stack_is_read_from_the_outermost_in():
    read = lambda _: (transforms.kinds(), transforms.is_vmapped(), transforms.is_differentiated())
    x = torch.ones(2)
    assert read(x) == ([], False, False)
    assert seen_under(functionalize, read, x) == (["Functionalize"], False, False)
    assert seen_under(lambda f: vmap(grad(f)), read, x) == (["Vmap", "Grad"], True, True)
