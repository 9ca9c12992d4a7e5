"""Each kind of state gets the result of its row in the manual's table, on every route."""

import copy
import functools
import io
import pickle

import pytest
import torch
from state_models import (
    INNOCENT,
    LEAKY,
    WIDTH,
    Layer,
    counts_beside_a_penalty,
    counts_in_place,
    keeps_the_full_weight,
    pruned,
    state_of,
)
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import batchrules
from batchrules import clipped_grad, grad_dots, grad_norms, per_sample_grad

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time")


class Branch(nn.Module):
    def forward(self, x):
        return x.sin() if x[0, 0] > 0 else x * 2


class Alone(nn.Module):
    def forward(self, x):
        x.detach().numpy()
        return x


# A route has the modules before and after the layer, the chunk size and the batch size.
ROUTES = {
    "whole": ([], [], None, 6),
    "one example": ([], [], None, 1),
    "chunks": ([], [], 4, 6),
    "split before": ([Branch()], [], None, 7),
    "split after": ([], [Branch()], None, 7),
    "looped": ([Alone()], [], None, 3),
    "one looped example": ([Alone()], [], None, 1),
}
routes = pytest.mark.parametrize("route", ROUTES)


def build(make, route):
    before, after, chunk_size, size = ROUTES[route]
    xs = torch.randn(size, 3, WIDTH, dtype=torch.double)
    return nn.Sequential(*before, make(), *after), xs, chunk_size


def params_of(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def loss_of(model):
    return lambda params, x: functional_call(model, params, x).sin().sum()


def gradient(model, x):
    grads = torch.autograd.grad(model(x).sin().sum(), list(params_of(model).values()))
    return torch.cat([each.flatten() for each in grads])


def rows(grads):
    return torch.cat([each.flatten(1) for each in grads.values()], 1)


def assert_is_ordinary(model, x):
    """Checks that the model can be copied, saved and run."""
    # Torch refuses to save a parametrized module whole.
    is_refused = any(map(nn.utils.parametrize.is_parametrized, model.modules()))
    torch.save(model.state_dict() if is_refused else model, io.BytesIO())
    assert_close(copy.deepcopy(model)(x), model(x))


@routes
@pytest.mark.parametrize("kind", INNOCENT)
def test_an_edit_that_reads_no_example_is_made_once(kind, route):
    model, xs, chunk_size = build(INNOCENT[kind], route)
    twins = [copy.deepcopy(model) for _ in xs]
    want = torch.stack([gradient(twin, x) for twin, x in zip(twins, xs, strict=True)])
    calls = {
        lambda m: rows(per_sample_grad(loss_of(m), chunk_size)(params_of(m), xs)): want,
        lambda m: clipped_grad(loss_of(m), 1, chunk_size)(params_of(m), xs).norms: want.norm(dim=1),
        lambda m: grad_dots(loss_of(m), chunk_size)(params_of(m), (xs,), (xs[:1],)): want
        @ want[:1].T,
    }
    for call, expected in calls.items():
        ours = copy.deepcopy(model)
        with batchrules.audit(strict="looped" not in route):
            assert_close(call(ours), expected)
        assert_close(state_of(ours), state_of(twins[0]))
        assert_is_ordinary(ours, xs[0])


@routes
@pytest.mark.parametrize("kind", [*INNOCENT, *LEAKY])
def test_vmap_makes_the_edits_of_a_loop(kind, route):
    model, xs, chunk_size = build(INNOCENT.get(kind) or LEAKY[kind][0], route)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for _ in range(2):
            got = batchrules.vmap(model, chunk_size=chunk_size)(xs)
            assert_close(got, torch.stack([twin(x) for x in xs]))
            assert_close(state_of(model), state_of(twin))
        assert_is_ordinary(model, xs[0])


def leaky(kind, route):
    model, xs, chunk_size = build(LEAKY[kind][0], route)
    return model.append(nn.Linear(WIDTH, 2, dtype=torch.double)), xs, chunk_size


@routes
@pytest.mark.parametrize("kind", LEAKY)
def test_an_edit_that_reads_an_example_is_made_as_in_a_loop(kind, route):
    model, xs, chunk_size = leaky(kind, route)
    twin, step = copy.deepcopy(model), per_sample_grad(loss_of(model), chunk_size)
    for _ in range(2):
        want = torch.stack([gradient(twin, x) for x in xs])
        assert_close(rows(step(params_of(model), xs)), want)
        assert_close(state_of(model), state_of(twin))
    assert_is_ordinary(model, xs[0])


@routes
@pytest.mark.parametrize("randomness", ["error", "different"])
@pytest.mark.parametrize("kind", LEAKY)
def test_clipped_grad_refuses_a_model_that_an_example_changes(kind, randomness, route):
    model, xs, chunk_size = leaky(kind, route)
    model.insert(0, Layer(counts_in_place))
    before, step = (
        state_of(model),
        clipped_grad(loss_of(model), 1, chunk_size, randomness=randomness),
    )
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"clipped_grad: an example changes \S*{LEAKY[kind][1]},"
        ):
            step(params_of(model), xs)
        assert_close(state_of(model), before, rtol=0, atol=0)
    assert_is_ordinary(model, xs[0])


@pytest.mark.parametrize("size", [1, 5])
def test_an_embedding_with_max_norm_is_refused_or_run_as_a_loop(size):
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.5), nn.Linear(4, 9)).double()
    model[1].weight, ids = model[0].weight, torch.randint(9, (size, 2))
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"changes 0\.weight, .* max_norm"):
        clipped_grad(loss_of(model), 1)(params_of(model), ids)
    assert_close(state_of(model), state_of(twin), rtol=0, atol=0)
    want = torch.stack([gradient(twin, row) for row in ids]).norm(dim=1)
    assert_close(grad_norms(loss_of(model))(params_of(model), ids), want)
    assert_close(state_of(model), state_of(twin))


def test_a_parameter_outside_any_module_is_named():
    loss = lambda params, x: (params["w"].data.add_(x), (params["w"] * x).sum())[1]
    with pytest.raises(RuntimeError, match=r"changes params\['w'\]"):
        clipped_grad(loss, 1)({"w": torch.ones(3)}, torch.ones(4, 3))


@pytest.mark.parametrize("same_objects", [False, True])
def test_grad_dots_runs_the_batch_and_then_the_other(same_objects):
    model, xs, _ = leaky("averages_in_place", "whole")
    twin, others = copy.deepcopy(model), xs if same_objects else xs[:2]
    first, second = (torch.stack([gradient(twin, x) for x in each]) for each in (xs, others))
    assert_close(grad_dots(loss_of(model))(params_of(model), (xs,), (others,)), first @ second.T)


def test_an_edit_in_a_late_chunk_starts_the_call_again():
    def step(self, x):
        x.mul_(2)
        if x.sum() > 100:
            self.total.add_(1)
        return x + self.total

    model, xs, _ = build(lambda: Layer(step), "split after")
    xs[4] += 100
    twin, theirs = copy.deepcopy(model), xs.clone()
    with torch.no_grad():
        got = batchrules.vmap(model, chunk_size=3)(xs)
        assert_close((got, xs), (torch.stack([twin(x) for x in theirs]), theirs))


@pytest.mark.parametrize("kind", ["caches_a_table", "registers_a_buffer"])
def test_vmap_stays_batched_once_a_cache_is_filled(kind):
    model, xs, _ = build(INNOCENT[kind], "whole")
    twin = copy.deepcopy(model)
    with batchrules.audit(strict=True):
        assert_close(batchrules.vmap(model)(xs), torch.stack([twin(x) for x in xs]))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "make", [pruned, lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH, dtype=torch.double))]
)
def test_a_weight_that_a_hook_computes_stays_batched(make):
    model, xs, _ = build(make, "whole")
    for _ in range(2):
        with torch.no_grad():
            for param in model.parameters():
                param.add_(0.1)
        with batchrules.audit(strict=True):
            got = per_sample_grad(loss_of(model))(params_of(model), xs)
            outputs = batchrules.vmap(model)(xs)
        assert model[0].weight.grad_fn is not None
        assert_close(rows(got), torch.stack([gradient(model, x) for x in xs]))
        assert_close(outputs, model(xs))


@routes
def test_a_module_keeps_no_cache_that_has_lost_its_graph(route):
    def step(self, x):
        if not self.is_ready:
            self.table, self.is_ready = self.weight.sum(0).exp(), True
        return x * self.table

    model, xs, chunk_size = build(lambda: Layer(step, table=None, is_ready=False), route)
    want = torch.stack([gradient(copy.deepcopy(model), x) for x in xs])
    for _ in range(2):
        assert_close(rows(per_sample_grad(loss_of(model), chunk_size)(params_of(model), xs)), want)
    assert_close(gradient(model, xs[0]), want[0])


def test_cached_parametrizations_give_their_gradients_in_every_chunk_and_call():
    model, xs, _ = build(lambda: nn.Linear(WIDTH, WIDTH, dtype=torch.double), "whole")
    nn.utils.parametrizations.weight_norm(model[0])
    want = torch.stack([gradient(model, x) for x in xs])
    with nn.utils.parametrize.cached():
        for chunk_size in (None, 2):
            got = per_sample_grad(loss_of(model), chunk_size)(params_of(model), xs)
            assert_close(rows(got), want)


def test_a_recurrent_layer_keeps_its_own_weights():
    model, xs = nn.GRU(3, 3), torch.randn(4, 2, 3)
    stacked = {name: torch.randn(4, *x.shape) for name, x in model.named_parameters()}
    run = lambda params, x: functional_call(model, params, x)[0].sum()
    with batchrules.audit(strict=True):
        clipped_grad(run, 1)(params_of(model), xs)
        batchrules.vmap(run)(stacked, xs)
    assert all(a is b for a, b in zip(model._flat_weights, model.parameters(), strict=True))
    assert_close(pickle.loads(pickle.dumps(model))(xs[0]), model(xs[0]))


def lazy_model():
    return nn.Sequential(nn.LazyLinear(50), nn.LazyBatchNorm1d().eval(), nn.Linear(50, 2))


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("entry", ["vmap", "per_sample_grad", "clipped_grad"])
def test_a_lazy_module_is_initialised_once(entry, randomness):
    model, xs = lazy_model(), torch.randn(6, 3, WIDTH)
    twin = lazy_model()
    twin[2] = copy.deepcopy(model[2])
    params, loss = dict(model[2].named_parameters("2")), loss_of(model)
    torch.manual_seed(1)
    twin(xs[0])
    norms = torch.stack([gradient(twin, x)[-102:].norm() for x in xs])
    torch.manual_seed(1)
    with batchrules.audit(strict=True):
        if entry == "vmap":
            got = batchrules.vmap(model, randomness=randomness, chunk_size=4)(xs)
            assert_close(got, torch.stack([twin(x) for x in xs]))
        elif entry == "per_sample_grad":
            got = per_sample_grad(loss, 4, randomness=randomness)(params, xs)
            assert_close(rows(got).norm(dim=1), norms)
        else:
            assert_close(clipped_grad(loss, 1, 4, randomness=randomness)(params, xs).norms, norms)
    assert type(model[0]) is nn.Linear and type(model[0].weight) is nn.Parameter
    assert_close(model.state_dict(), twin.state_dict())
    assert_is_ordinary(model, xs[0])


def test_a_lazy_module_that_may_not_draw_stays_lazy():
    model, xs = lazy_model(), torch.randn(6, 3, WIDTH)
    with pytest.raises(RuntimeError, match="randomness"):
        batchrules.vmap(model)(xs)
    assert type(model[0]) is nn.LazyLinear and model[0].has_uninitialized_params()
    assert model(xs[0]).isfinite().all() and model[0].weight.std() > 0.1


def test_lazy_parameters_cannot_be_differentiated():
    model = lazy_model()
    with pytest.raises(ValueError, match=r"params\['0.weight'\] is not initialised"):
        per_sample_grad(loss_of(model))(dict(model.named_parameters()), torch.randn(2, 3, WIDTH))


@pytest.mark.parametrize("has_grads", [False, True])
def test_a_module_may_be_moved_to_where_it_is(has_grads):
    model, xs, _ = build(lambda: nn.Linear(WIDTH, WIDTH, dtype=torch.double), "whole")
    encoder = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).double().eval()
    if has_grads:
        encoder(xs[0]).sum().backward()
    want = torch.stack([gradient(model, encoder(x).detach()) for x in xs])
    buffer, weight = encoder[1].running_mean, encoder.requires_grad_(False)[0].weight
    model.register_forward_pre_hook(lambda module, args: (module.to(args[0].device), None)[1])
    loss = lambda params, x: loss_of(model)(params, encoder.to(x.device, x.dtype)(x))
    with batchrules.audit(strict=True):
        assert_close(rows(per_sample_grad(loss)(params_of(model), xs)), want)
    assert encoder[1].running_mean is buffer and encoder[0].weight is weight
    assert_is_ordinary(encoder, xs[0])


def test_a_method_of_a_module_is_watched_too():
    model, xs, _ = build(LEAKY["averages_by_rebinding"][0], "whole")
    layer, w = model[0], torch.ones(WIDTH, dtype=torch.double)
    with pytest.raises(RuntimeError, match="changes total"):
        clipped_grad(lambda w, x: (layer.forward(x) * w).sum(), 1)(w, xs)


@routes
def test_an_attribute_of_a_weight_reaches_the_model(route):
    model, xs, chunk_size = build(lambda: Layer(keeps_the_full_weight), route)
    twin = copy.deepcopy(model)
    want = torch.stack([gradient(twin, x) for x in xs])
    assert_close(
        clipped_grad(loss_of(model), 1, chunk_size)(params_of(model), xs).norms, want.norm(dim=1)
    )
    ours, theirs = (next(x.parameters()) for x in (model, twin))
    assert_close((ours, ours.full), (theirs, theirs.full))


@pytest.mark.parametrize("route", ["whole", "split after", "looped"])
def test_a_flag_that_is_set_around_the_call_ends_as_it_was(route):
    model, xs, _ = build(lambda: nn.Sequential(nn.Dropout(), Layer(lambda self, x: x)), route)
    hidden = {"model": [model]}

    def loss(params, x):
        (module,) = hidden["model"]
        was = module.training
        result = functional_call(module.eval(), params, x).sin().sum()
        module.train(was)
        return result

    got = clipped_grad(loss, 1)(params_of(model), xs).norms
    assert all(module.training for module in model.modules())
    assert_close(got, torch.stack([gradient(model.eval(), x).norm() for x in xs]))


def test_an_attribute_of_a_modules_class_is_state():
    class Counting(nn.Module):
        count = 0

        def forward(self, x):
            Counting.count += 1
            return x * Counting.count

    model, xs = Counting(), torch.ones(3)
    assert batchrules.vmap(model)(xs).tolist() == [1, 2, 3]
    assert per_sample_grad(lambda w, x: model(w * x), 1)(torch.ones(()), xs).tolist() == [4, 4, 4]
    assert Counting.count == 4


@pytest.mark.parametrize("kind", ["counts_in_place", "averages_in_place"])
def test_the_notes_of_the_compiler_are_no_state(kind):
    model, xs, _ = build(INNOCENT.get(kind) or LEAKY[kind][0], "looped")
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    step = lambda model: clipped_grad(loss_of(model), 1)(params_of(model), xs).norms
    if kind in INNOCENT:
        assert_close(step(compiled), step(twin))
    else:
        with pytest.raises(RuntimeError, match=r"changes _orig_mod\.1\.total"):
            step(compiled)
    assert_close(state_of(model), state_of(twin))


def test_a_module_that_the_loss_builds_and_caches_stays_whole():
    error = functools.cache(lambda: nn.HuberLoss(delta=100.0))
    w, xs = torch.randn(3), torch.randn(5, 3)
    got = clipped_grad(lambda w, x: error()(w - x, x * 0), torch.inf, 2)(w, xs).grads
    assert_close(got, (w - xs).sum(0) / 3)


@routes
def test_a_value_with_a_graph_costs_its_module_no_other_edit(route):
    model, xs, chunk_size = build(lambda: Layer(counts_beside_a_penalty, count=0), route)
    twin = copy.deepcopy(model)
    for _ in range(2):
        want = gradient(twin, xs[0]).norm()
        assert_close(grad_norms(loss_of(model), chunk_size)(params_of(model), xs)[0], want)
        assert_close(state_of(model), state_of(twin))


def test_a_module_that_is_only_assigned_to_is_watched():
    def step(x, modules):
        modules[0].total = modules[0].total + 1
        return x * modules[0].total

    layer, xs = Layer(None), torch.ones(3, WIDTH)
    want = layer.total + torch.arange(1, 4)[:, None]
    assert_close(batchrules.vmap(step)(xs, modules=[layer]), want)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_dict_that_functional_call_writes_to_is_state(chunk_size):
    model, xs, _ = build(INNOCENT["counts_by_rebinding"], "whole")
    buffers, start = dict(model.named_buffers()), model[0].total
    loss = lambda w, x: functional_call(model, buffers, x * w).sin().sum()
    w = torch.ones(WIDTH, dtype=torch.double)
    first = per_sample_grad(loss, 1)(w, xs)
    assert_close(buffers["0.total"], start + 1)
    buffers["0.total"] = start
    assert_close(per_sample_grad(loss, chunk_size)(w, xs), first)
    assert model[0].total is start


@pytest.mark.parametrize("route", ["whole", "chunks", "looped"])
def test_an_aux_has_the_values_that_its_example_saw(route):
    model, xs, chunk_size = build(INNOCENT["counts_in_place"], route)
    want = (model[-1].total + 1).expand(len(xs), -1)
    loss = lambda params, x: (loss_of(model)(params, x), model[-1].total)
    assert_close(grad_norms(loss, chunk_size, has_aux=True)(params_of(model), xs)[1], want)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_observers_that_are_off_are_not_refused():
    model, xs = nn.Sequential(nn.Linear(WIDTH, 2)), torch.randn(3, 1, WIDTH)
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model, inplace=True)(xs[:, 0])
    step = clipped_grad(loss_of(model), 1)
    with pytest.raises(RuntimeError, match="an example changes"):
        step(params_of(model), xs)
    model.apply(torch.ao.quantization.disable_observer)
    want = torch.stack([gradient(model, x).norm() for x in xs])
    assert_close(step(params_of(model), xs).norms, want)


def test_an_example_may_edit_memory_that_its_own_arguments_share():
    def loss(w, inputs, labels):
        labels[0] = 0
        return (w * inputs).sum() * labels.sum()

    rows = torch.rand(5, 4)
    edited = rows.index_fill(1, torch.tensor([1]), 0)
    got = clipped_grad(loss, torch.inf)(torch.ones(3), rows[:, :-1], rows[:, 1:]).grads
    assert_close((got, rows), (edited[:, 1:].sum(1) @ edited[:, :-1], edited))
    with pytest.raises(RuntimeError, match="changes the batch, in memory that the examples share"):
        clipped_grad(lambda w, x: (w * x.add_(1)).sum(), 1)(
            torch.ones(3), torch.ones(3).expand(5, 3)
        )


def test_a_module_that_the_loss_makes_is_no_state():
    def loss(w, x):
        error = nn.MSELoss()
        error(x, x)
        error.last = x
        return error(w * x, x)

    w, xs = torch.randn(3), torch.randn(5, 3)
    with batchrules.audit(strict=True):
        got = clipped_grad(loss, torch.inf, 2)(w, xs).grads
    assert_close(got, (2 * (w * xs - xs) * xs / 3).sum(0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_hides_no_edit(reentrant):
    model, xs, _ = leaky("batch_norm", "whole")
    loss = lambda params, x: checkpoint(
        loss_of(model), params, x.requires_grad_(), use_reentrant=reentrant
    )
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"changes 0\.running_mean"):
        clipped_grad(loss, 1)(params_of(model), xs)
    assert_close(state_of(model), before, rtol=0, atol=0)


def test_an_edit_that_only_a_version_shows_is_undone():
    """Compiled code writes to memory itself, and then tells autograd."""

    def step(self, x):
        self.total.numpy()[:] += x.detach().numpy()[0]
        torch.autograd.graph.increment_version(self.total)
        return x

    model, xs, _ = build(lambda: Layer(step), "one looped example")
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"changes 1\.total"):
        clipped_grad(loss_of(model), 1)(params_of(model), xs)
    assert_close(state_of(model), before, rtol=0, atol=0)


def test_an_unseen_edit_of_a_parameter_is_an_error():
    def step(self, x):
        torch.autograd.graph.increment_version(frozen)
        return x

    model, xs, _ = build(lambda: Layer(step), "one looped example")
    frozen = model[1].bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"compiled code has edited 1\.bias in place"):
        clipped_grad(loss_of(model), 1)(params_of(model), xs)


def test_an_edit_of_what_the_backward_pass_needs_raises_as_in_a_loop():
    def step(self, x):
        x = (x @ self.weight) * self.total
        self.total.add_(1)
        return x

    model, xs, _ = build(lambda: Layer(step), "whole")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        per_sample_grad(loss_of(model))(params_of(model), xs)


@pytest.mark.parametrize("kind", ["counts_in_place", "counts_in_python", "averages_in_place"])
def test_an_error_leaves_the_model_as_it_was(kind):
    model, xs, _ = build(INNOCENT.get(kind) or LEAKY[kind][0], "whole")
    before, labels = state_of(model), torch.tensor([0, 1, 0, 1, 9, 0])
    loss = lambda params, x, label: functional_call(model, params, x)[label].sum()
    with pytest.raises(IndexError):
        per_sample_grad(loss, 2)(params_of(model), xs, labels)
    assert_close(state_of(model), before, rtol=0, atol=0)


def test_a_dummy_for_which_the_function_never_ends_is_given_up():
    def step(self, x):
        while x.norm() < 0.1:
            x = x * 2
        return counts_in_place(self, x)

    model, xs, _ = build(lambda: Layer(step), "whole")
    want = model[0].total + 1
    clipped_grad(loss_of(model), 1)(params_of(model), xs)
    assert_close(model[0].total, want)


def test_a_rotary_table_that_grows_is_rebuilt_once():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=4,
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0},
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(20, (7, 9))
    mask = (torch.arange(9) < torch.tensor([9, 9, 9, 5, 6, 7, 8])[:, None]).long()
    twin = copy.deepcopy(model)
    inputs = lambda ids, mask: {
        "input_ids": ids[None],
        "attention_mask": mask[None],
        "labels": ids[None],
    }
    loss = lambda params, *row: functional_call(model, params, (), inputs(*row)).loss
    each = lambda row: torch.autograd.grad(twin(**inputs(*row)).loss, [*twin.parameters()])
    want = [torch.nn.utils.get_total_norm(each(row)) for row in zip(ids, mask, strict=True)]
    with batchrules.audit(strict=True):
        assert_close(clipped_grad(loss, 1)(params_of(model), ids, mask).norms, torch.stack(want))
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    assert_close(copy.deepcopy(model)(ids).logits, twin(ids).logits)
