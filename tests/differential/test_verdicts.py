"""Plants faults in hand-made draws, where each excuse of the differential test could hide one."""

import contextlib
import math

import pytest
import torch
from differential import excuses
from differential.compositions import Derivative
from differential.draws import Draw
from differential.verdicts import judge

from batchrules import fallbacks
from batchrules.testing._example import Example
from batchrules.testing._layouts import Level
from batchrules.testing._outcomes import Result

VMAP, SHARED = Level(2, (0,)), Level(2, (0, None))
GRAD, JVP, JACREV, JACFWD = (
    Derivative(x, (0,), False) for x in ("grad", "jvp", "jacrev", "jacfwd")
)
FOLLOWING_JVP = Derivative("jvp", (0,), True)
X = torch.tensor([[1.0, 2.5, 3.5], [4.5, 5.5, 6.5]], dtype=torch.float64)
INF, EXPANDED = X.where(X != 2.5, math.inf), X[:1].expand(2, 3)
IN_PLACE = "vmap: inplace arithmetic(self, *extra_args) is not possible"


def flip(x, *others):
    return x.flip(0)


def made(fn, layers, *tensors, name="flip", options=()):
    """No rule meets a loop of these functions, so the rules may stay on."""
    example = Example(fn, tuple(x[0] for x in tensors))
    drawn = Draw(name, name, frozenset(options), example, layers, list(tensors), [])
    with contextlib.suppress(NotImplementedError):
        drawn.expected = drawn.run("loops")
    return drawn


def judged_with_fault(spoil, drawn):
    rule = lambda op, x, dims: spoil(x.front().flip(1))
    with fallbacks.register(torch.ops.aten.flip.default, rule):
        return judge(drawn)


def raises(message):
    def spoil(y):
        raise RuntimeError(message)

    return spoil


def test_an_element_that_rounding_decides_excuses_no_other():
    drawn = made(lambda x: x.flip(0).ceil(), [VMAP], X)
    rounded = judged_with_fault(lambda y: y * (1 + 1e-15), drawn)
    assert rounded == Result("n/a", "rounding decides the loop's result")
    assert judged_with_fault(lambda y: y + 1, drawn).outcome == "wrong"
    assert judged_with_fault(lambda y: y.float(), drawn).outcome == "wrong"


@pytest.fixture
def without_reference():
    """As if stock lacked the derivative. Finite differences are too rough in float32."""
    drawn = made(flip, [VMAP, JVP], X.float())
    drawn.expected = None
    return drawn


def test_a_draw_without_a_reference_is_not_ok(without_reference):
    assert judge(without_reference) == Result("n/a", "there is no reference")


@pytest.mark.parametrize(
    ("spoil", "outcome"), [(lambda y: y.flip(0), "wrong"), (raises("no rule"), "error")]
)
def test_without_a_reference_the_batch_must_equal_our_own_loop(without_reference, spoil, outcome):
    assert judged_with_fault(spoil, without_reference).outcome == outcome


def test_a_derivative_that_is_all_nan_confirms_nothing():
    drawn = made(lambda x: x.flip(0).sin(), [VMAP, GRAD], X * math.nan)
    assert judge(drawn) == Result("n/a", "the loop's derivative is all NaN or inf")


def test_an_in_place_op_may_refuse_a_tangent_that_the_examples_share():
    drawn = made(torch.Tensor.exp_, [VMAP, JVP], X)
    assert judge(drawn) == Result("n/a", "vmap refuses to write to a shared tensor")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Level(2, (0, 0))], IN_PLACE),
        ([SHARED], IN_PLACE),
        ([SHARED, FOLLOWING_JVP], IN_PLACE),
        ([SHARED, GRAD], "a variable has been modified by an inplace operation"),
    ],
)
def test_no_other_error_of_an_in_place_op_is_dropped(layers, message):
    drawn = made(lambda x, y: x.exp_().flip(0), layers, X, X)
    assert judged_with_fault(raises(message), drawn).outcome == "error"


def test_only_a_random_op_may_be_refused_as_one():
    assert judge(made(torch.rand_like, [VMAP], X)) == Result("n/a", "vmap refuses a random op")
    refuse = raises("vmap: called random operation while in randomness error mode")
    assert judged_with_fault(refuse, made(flip, [VMAP], X)).outcome == "error"


def test_only_a_scalar_argument_may_be_refused_as_a_number():
    assert judge(made(lambda x: x * x.item(), [VMAP], X[:, 0])).outcome == "n/a"
    assert judge(made(lambda x: x * x[0].item(), [VMAP], X)).outcome == "error"


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ([VMAP], "vmap"),
        ([VMAP, GRAD], "vmap_vjp"),
        ([GRAD, VMAP], "vmap"),
        ([VMAP, JVP], "vmap_jvp jvp"),
        ([JACREV], "jacrev"),
        ([JACFWD, GRAD], "vmap_jvp jvp jacfwd_jacrev"),
        ([GRAD, VMAP, GRAD], "vmap_vjp jacrev_jacrev"),
    ],
)
def test_a_composition_is_named_by_the_transforms_that_it_contains(layers, names):
    assert excuses.transforms(layers) == set(names.split())


@pytest.mark.parametrize(
    ("layers", "options", "is_excused"),
    [
        ([VMAP, GRAD], ["sparse=True"], True),
        ([VMAP], ["sparse=True"], False),
        ([VMAP, JVP], ["sparse=True"], False),
        ([VMAP, GRAD], ["sparse=False"], False),
    ],
)
def test_a_ledger_entry_holds_only_under_its_transforms_and_conditions(layers, options, is_excused):
    drawn = made(flip, layers, X, name="nn.functional.embedding", options=options)
    error = Result("error", "vmap cannot batch the sparse gradient of an embedding table")
    assert bool(excuses.reason(drawn, error)) == is_excused


@pytest.mark.parametrize(
    ("name", "layers", "x"),
    [
        ("nn.functional.embedding_bag", [VMAP, GRAD], X),
        ("nn.functional.grid_sample", [VMAP, GRAD], INF),
        ("nn.functional.layer_norm", [VMAP], INF),
        ("special.hermite_polynomial_h", [VMAP], INF),
        ("linspace", [GRAD, VMAP], X),
        ("signal.windows.gaussian", [VMAP, JVP], X),
        ("lstm", [VMAP, GRAD], EXPANDED),
    ],
)
def test_a_known_failure_excuses_no_wrong_value_that_lacks_its_cause(name, layers, x):
    drawn = made(flip, layers, x, name=name)
    assert judged_with_fault(lambda y: 2 * y, drawn).outcome == "wrong"


def test_a_known_failure_is_excused_with_its_cause():
    drawn = made(flip, [VMAP], INF.where(X != 1, math.nan), name="nn.functional.layer_norm")
    result = judged_with_fault(lambda y: y.where(~y.isnan(), math.inf), drawn)
    assert result == Result("n/a", "the weight is applied in another order")
