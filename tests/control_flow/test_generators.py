import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from loop_checks import assert_same, branch, signed, unbatchable

import batchrules
from batchrules._control_flow import generators
from batchrules._control_flow.draws import Draws

DRAWS = {
    "random": lambda: random.random(),
    "getrandbits": lambda: random.getrandbits(50),
    "gauss": lambda: random.gauss(),
    "numpy": lambda: np.random.rand(),
    "numpy's normal": lambda: np.random.randn(),
    "torch": lambda: torch.rand((), dtype=torch.float64),
    "torch's normal": lambda: torch.randn((), dtype=torch.float64),
    "torch's by name": lambda generator=torch.default_generator: torch.rand(
        (), dtype=torch.float64, generator=generator
    ),
}
# These are bound before any call, as by `from random import random`.
BOUND = {"bound random": random.random, "bound gauss": random.gauss, "bound numpy": np.random.randn}
STEPS = {"split": branch, "loop": unbatchable}

pytestmark = [
    pytest.mark.filterwarnings("ignore:batchrules.vmap ran"),
    pytest.mark.filterwarnings("ignore:.*share those draws"),
]
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
each_draw_or_bound = pytest.mark.parametrize("draw", (DRAWS | BOUND).values(), ids=DRAWS | BOUND)
each_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
each_randomness = pytest.mark.parametrize("randomness", ["same", "different"])


@pytest.fixture
def elsewhere():
    """Calls a function on another thread, as a loader would at that moment."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda func: pool.submit(func).result(timeout=60)


def seed(value):
    for each in random.seed, np.random.seed, torch.manual_seed:
        each(value)


def drawing(draw, step):
    def f(x):
        before = x * 0 + draw()
        step(x)
        return torch.cat([before, x * 0 + draw()])

    return f


def all_differ(values):
    return len(set(map(float, values))) == len(values)


@pytest.mark.parametrize(
    ("draw", "randomness"),
    [
        *(pytest.param(x, "same", id=f"{name}-same") for name, x in DRAWS.items()),
        *(pytest.param(x, "different", id=name) for name, x in (DRAWS | BOUND).items()),
    ],
)
@each_step
def test_a_generator_that_only_another_thread_uses_keeps_its_stream(
    draw, step, randomness, elsewhere
):
    drawn, own, xs = [], torch.Generator(), signed(1)

    def f(x):
        drawn.append(elsewhere(draw))
        return step(x) * torch.rand((), generator=own)

    seed(0)
    batchrules.vmap(f, randomness=randomness, chunk_size=4)(xs)
    drawn.append(draw())
    seed(0)
    assert drawn == [draw() for _ in drawn]


@each_draw
@each_step
@each_randomness
def test_no_draw_of_another_thread_comes_again_though_the_function_shares_its_generator(
    draw, step, randomness, elsewhere
):
    others, ours = [], []

    def between_others():
        others.append(elsewhere(draw))
        drawn = draw()
        others.append(elsewhere(draw))
        return drawn

    mapped = batchrules.vmap(drawing(between_others, step), randomness=randomness, chunk_size=4)
    for _ in range(2):
        rows = mapped(signed(1))
        assert randomness == "different" or (rows == rows[0]).all()
        ours += rows.unique().tolist()
    assert all_differ([*others, *ours, *(draw() for _ in range(50))])


@each_draw
def test_same_holds_beside_a_thread_that_never_stops_drawing(draw):
    others, done = [], threading.Event()

    def load():
        while not done.wait(1e-5):
            others.extend(draw() for _ in range(10))

    mapped = batchrules.vmap(drawing(draw, branch), randomness="same")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            results = torch.stack([mapped(signed(1)) for _ in range(10)])
        finally:
            done.set()
        loading.result()
    assert (results == results[:, :1]).all()
    assert all_differ(others)


@each_draw
def test_calls_on_two_threads_share_no_draw(draw, elsewhere):
    inner, xs, others = batchrules.vmap(drawing(draw, branch), randomness="same"), signed(1), []

    def step(x):
        others.append(elsewhere(lambda: inner(xs)))
        branch(x)

    rows = batchrules.vmap(drawing(draw, step), randomness="same")(xs)
    results = torch.stack([rows, *others])
    assert (results == results[:, :1]).all()
    assert all_differ([*results[:, 0].flatten(), draw(), draw()])


@each_draw_or_bound
@each_step
def test_one_thread_draws_what_one_example_would_draw(draw, step):
    def run(func):
        seed(0)
        draw()  # It may leave a spare normal draw.
        return func(), draw(), draw(), torch.initial_seed()

    f, xs = drawing(draw, step), signed(1)
    mapped = batchrules.vmap(f, randomness="same", chunk_size=4)
    assert_same(run(lambda: mapped(xs)), run(lambda: f(xs[0]).expand(6, 2)))


@each_draw_or_bound
@pytest.mark.parametrize(
    "seed_torch", [torch.manual_seed, lambda value: torch.default_generator.manual_seed(value)]
)
def test_the_function_may_seed_the_generators_and_put_them_back(draw, seed_torch):
    def f(x, number):
        pythons, numpys = random.getstate(), np.random.get_state()
        with torch.random.fork_rng():
            for each in random.seed, np.random.seed, seed_torch:
                each(int(number))
            drawn = x * 0 + draw()
        random.setstate(pythons)
        np.random.set_state(numpys)
        return drawn

    args = signed(1), torch.tensor([1, 2, 3, 1, 2, 3])
    seed(0)
    expected = torch.stack(list(map(f, *args))), draw()
    seed(0)
    assert_same((batchrules.vmap(f, randomness="same")(*args), draw()), expected)


def test_the_two_batches_of_grad_dots_share_draws_that_no_other_thread_makes(elsewhere):
    others = []

    def loss(w, x):
        scale = torch.rand((), dtype=x.dtype)
        others.append(elsewhere(DRAWS["torch"]))
        return (w * x * scale).sum()

    ones = lambda *shape: torch.ones(shape, dtype=torch.float64)
    seed(0)
    first = DRAWS["torch"]()
    seed(0)
    dots = batchrules.grad_dots(loss, randomness="same")(ones(1), (ones(2, 1),), (ones(3, 1),))
    assert_same(dots, first**2 * ones(2, 3))
    assert all_differ([first, *others, DRAWS["torch"]()])


def test_a_function_that_is_imported_during_a_call_works_after_it():
    kept = []
    batchrules.vmap(lambda x: kept.append(random.random) or x, randomness="same")(signed(1))
    seed(0)
    drawn = kept[0](), random.random()
    seed(0)
    assert drawn == (random.random(), random.random())


def test_a_function_that_is_kept_from_one_call_does_not_repeat_in_the_next(elsewhere):
    kept, others = [], []

    def f(x):
        kept.append(random.random)
        others.append(elsewhere(kept[0]))
        return branch(x)

    for _ in range(2):
        batchrules.vmap(f, randomness="same")(signed(1))
    assert all_differ(others)


def test_a_mock_of_a_function_is_called_and_stays(monkeypatch):
    monkeypatch.setattr(random, "random", mock := lambda: 2.0)
    xs = signed(1)
    assert_same(batchrules.vmap(lambda x: x * random.random(), randomness="same")(xs), xs * 2)
    assert random.random is mock


@pytest.mark.parametrize("name", ["random", "numpy", "torch"])
def test_another_thread_may_seed_a_generator_during_a_call(name, elsewhere):
    def f(x):
        noise = torch.rand(())
        elsewhere(lambda: seed(5))
        return branch(x) * noise

    batchrules.vmap(f, randomness="same")(signed(1))
    drawn = DRAWS[name]()
    seed(5)
    assert drawn == DRAWS[name]()


def test_a_function_that_puts_torchs_state_back_repeats_no_draw_of_another_thread(elsewhere):
    others = []

    def f(x):
        with torch.random.fork_rng():
            others.append(elsewhere(DRAWS["torch"]))
            return x * torch.rand(())

    xs, runs = signed(1), []
    for _ in range(2):
        seed(0)
        for _ in range(3):
            batchrules.vmap(f, randomness="same")(xs)
        runs.append(torch.stack(others))
        others.clear()
    assert all_differ(runs[0]) and runs[0].equal(runs[1])


@pytest.mark.parametrize("fails", [False, True])
def test_an_interrupt_at_any_line_leaves_the_generators_unhooked(fails, elsewhere):
    files = {generators.__file__}
    draws = [DRAWS[name] for name in ("random", "numpy", "torch")]

    def f(x):
        x = x + sum(draw() for draw in draws)
        return x.no_such_method() if fails else x

    def mapped(xs):
        with contextlib.suppress(AttributeError):
            batchrules.vmap(f, randomness="same")(xs)
        return xs

    xs, default, places, calls = signed(1), torch.default_generator, [], []

    def interrupt_at_a_new_place(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        place = frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno
        if event == "line" and place not in places:
            places.append(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_place

    def draw_all():
        sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
        drawn = [draw() for draw in draws]
        sys.setprofile(None)
        return drawn

    mapped(xs)
    result, tracer, drawn = None, sys.gettrace(), []
    while result is None:
        sys.settrace(interrupt_at_a_new_place)
        try:
            result = mapped(xs)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        drawn += elsewhere(draw_all)
        elsewhere(lambda: mapped(xs))  # This would wait for a lock that was left taken.
        assert not files.intersection(calls), places[-1]
        assert torch.default_generator is torch.random.default_generator is default
        assert not generators.is_isolated()
    assert len(places) > 50
    assert all_differ(drawn)


@each_draw
def test_a_trial_inside_a_call_can_undo_its_draws(draw, elsewhere):
    call, others = Draws("different", []), []

    def try_once(trial):
        tried = draw()
        others.append(elsewhere(lambda: torch.rand(())))
        trial.rewind()
        return tried

    def run():
        before, trial = draw(), Draws("same", [])
        return before, trial.isolated(lambda: try_once(trial)), draw()

    before, tried, after = call.isolated(run)
    assert tried == after and all_differ([before, after, *others, draw()])
