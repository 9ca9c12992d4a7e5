"""Cases for rules.py: the ops that are not layers. An example is about 32 by 32, at scale 1."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.func import grad, jvp

import batchrules
from batchrules._core.versions import is_in_place

aten = torch.ops.aten
Cases = dict[str, tuple[Any, ...]]


def cases(batch: int, scale: int) -> Cases:
    families = (elementwise, views, indexing, reductions, histograms, linalg, fft, factories)
    return {name: case for family in families for name, case in family(batch, 32 * scale).items()}


def find(name: str) -> Callable[..., Any]:
    """Finds an op by a name such as "add.Tensor". An in-place op is made to write to a copy."""
    op = operator.attrgetter(name.removeprefix("aten::") + ".default" * ("." not in name))(aten)
    if is_in_place(op):
        return lambda first, *args, **kwargs: op(first.clone(), *args, **kwargs)
    return op


def call(name: str, *args: Any, **kwargs: Any) -> Cases:
    """Makes a case that calls one op, with each tensor in `args` batched."""
    op = find(name)
    slots = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]

    def fn(*tensors: torch.Tensor) -> Any:
        given = dict(zip(slots, tensors, strict=True))
        return op(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)

    return {name: (fn, *(args[i] for i in slots))}


def merged(*parts: Cases) -> Cases:
    return {name: case for part in parts for name, case in part.items()}


def list_powers(x: torch.Tensor) -> Cases:
    """Times the tangents of `_foreach_pow`, since only its derivatives are ours."""
    powers = {
        "_foreach_pow.List": lambda x: torch._foreach_pow([x], [x]),
        "_foreach_pow.Scalar": lambda x: torch._foreach_pow([x], 2),
        "_foreach_pow.ScalarAndTensor": lambda x: torch._foreach_pow(2, [x]),
        "_foreach_pow.ScalarList": lambda x: torch._foreach_pow([x], [2]),
        "_foreach_pow_.List": lambda x: torch._foreach_pow_([x.clone()], [x]),
        "_foreach_pow_.Scalar": lambda x: torch._foreach_pow_([x.clone()], 2),
        "_foreach_pow_.ScalarList": lambda x: torch._foreach_pow_([x.clone()], [2]),
    }
    return {name: (lambda x, fn=fn: jvp(fn, (x,), (x,)), x) for name, fn in powers.items()}


def elementwise(batch: int, n: int) -> Cases:
    x, scalar = torch.rand(batch, n, n) + 0.5, torch.rand(batch)
    z, mask = torch.complex(x, x), x > 1
    special = merged(
        *(call(name, z) for name in ("_conj_physical", "conj_physical_", "conj")),
        call("_dirichlet_grad", x / 2, x, x + 2),
        call("_prelu_kernel_backward", x, x, x[:, :1]),
        call("clamp_", x, 0.7, 1.2),
        call("clip_", x, 0.7, 1.2),
        call("div_.Scalar_mode", x, 2, rounding_mode="floor"),
        call("float_power_.Scalar", x.double(), 2),
        call("float_power_.Tensor", x.double(), x),
        call("fill.Tensor", x, scalar),
        call("masked_fill.Tensor", x, mask, scalar),
        call("masked_fill_.Tensor", x, mask, scalar),
        call("rrelu_with_noise_backward", x, x, x, 0.1, 0.3, True, False),
        list_powers(x),
    )
    plain = {}
    for rule in batchrules.rules():
        name = rule.op.removeprefix("aten::")
        if rule.family == "elementwise" and name not in special:
            schema = torch._C._get_schema(*rule.op.partition(".")[::2])
            kinds = [(a, "Tensor" in str(a.type)) for a in schema.arguments]
            needed = [is_tensor for a, is_tensor in kinds if is_tensor or not a.has_default_value()]
            plain |= call(name, *(x + i if is_tensor else 2 for i, is_tensor in enumerate(needed)))
    return plain | special


def views(batch: int, n: int) -> Cases:
    x = torch.randn(batch, n, n)
    z, row, thin = torch.complex(x, x), x[:, 0].clone(), x.unsqueeze(2)
    return merged(
        *(call(name, x) for name in ("_neg_view_copy", "detach_copy", "lift_fresh_copy", "t_copy")),
        call("_conj_copy", z),
        call("_reshape_alias_copy", x, [n * n], [1]),
        call("_reshape_copy", x, [n * n]),
        call("as_strided", x, [n], [n + 1]),
        call("as_strided_scatter", x, row, [n], [n + 1]),
        call("diagflat", row),
        call("fill_diagonal_", x, 1),
        call("moveaxis.int", x, 0, 1),
        call("permute_copy", x, [1, 0]),
        call("select_copy.int", x, 0, 1),
        call("slice_copy.Tensor", x, 0, 1, -1),
        call("split_copy.Tensor", x, n // 4),
        call("squeeze_", thin),
        call("squeeze_copy", thin),
        call("squeeze_copy.dim", thin, 1),
        call("squeeze_copy.dims", thin, [1]),
        call("transpose_copy.int", x, 0, 1),
        call("unsafe_split_with_sizes", x, [1, n - 1]),
        call("unsqueeze_copy", x, 0),
        call("view_as_complex_copy", torch.view_as_real(z)),
        call("view_as_real_copy", z),
        call("view_copy.dtype", x, torch.int32),
        {
            "_chunk_cat": (lambda x: torch._chunk_cat([x, x], 0, 3), x),
            "block_diag": (torch.block_diag, x, x),
            "column_stack": (lambda x: torch.column_stack([x, x]), x),
            "narrow.Tensor": (lambda x: x.narrow(0, torch.tensor(1), 3), x),
            "pad_sequence": (lambda x: torch.nn.utils.rnn.pad_sequence([x, x[1:]]), x),
            "tensor_split": (lambda x: x.tensor_split(torch.tensor([1, 3])), x),
        },
    )


def indexing(batch: int, n: int) -> Cases:
    x = torch.randn(batch, n, n)
    mask, order = x > 0, x.argsort()
    rows, flat = order[:, 0], x.flatten(1).argsort()[:, : 4 * n]
    values, half = x.flatten(1)[:, : 4 * n], order < n // 2
    fills, few, scalar = ("index_fill", "index_fill_"), rows[:, :4], torch.rand(batch)
    return merged(
        call("argwhere", half),
        call("cummaxmin_backward", x, x, x.cummax(1).indices, 0),
        call("index_add", x, 0, rows, x),
        call("index_add_", x, 1, rows, x),
        call("index_copy_", x, 0, rows, x),
        *(call(f"{op}.int_Scalar", x, 1, few, 1.0) for op in fills),
        *(call(f"{op}.int_Tensor", x, 1, few, scalar) for op in fills),
        call("index_reduce", x, 0, rows, x, "amax"),
        call("index_reduce_", x, 0, rows, x, "mean"),
        call("isin.Scalar_Tensor", 3, order),
        call("isin.Tensor_Scalar", order, 3),
        call("isin.Tensor_Tensor", order, flat),
        call("masked_scatter_", x, mask, x),
        call("nonzero_static", mask, size=n),
        call("put", x, flat, values),
        call("put_", x, flat, values),
        call("repeat_interleave.Tensor", rows),
        call("scatter_.reduce", x, 1, order, x, reduce="add"),
        call("scatter_.src", x, 1, order, x),
        call("scatter_.value", x, 1, order, 1),
        call("scatter_.value_reduce", x, 1, order, 1, reduce="add"),
        call("searchsorted.Scalar", values.sort().values, 0.5),
        call("take", x, flat),
        {
            "index_add, shared": (lambda x: x.index_add(0, rows[0], x), x),
            "one_hot": (lambda rows: F.one_hot(rows, n), rows),
            "nonzero": (lambda half: (half.nonzero(), torch.where(half)), half),
            "nonzero as a tuple": (lambda half: half.nonzero(as_tuple=True), half),
            "unique": (lambda x: (x.unique(), x.unique(dim=0)), order),
            "unique_consecutive": (torch.unique_consecutive, rows),
            "item": (lambda x: x * (x.item() + aten._local_scalar_dense(x)), torch.ones(batch)),
            "equal": (lambda x: x + x.equal(x), x),
            "isin, few": (torch.isin, order, few),
            "masked_select": (lambda x: x.masked_select(mask[0]), x),
        },
    )


def reductions(batch: int, n: int) -> Cases:
    x = torch.rand(batch, n, n)
    q, lengths = x[:, 0, :3], torch.full((batch, n // 4), 4)
    segments = lambda x, lengths: torch.segment_reduce(x, "max", lengths=lengths)
    product = lambda x, index: x.scatter_reduce(1, index, x, "prod").sum()
    glu_grad = grad(lambda x: F.glu(x).sum())
    return merged(
        *(call(name, x, q, 1) for name in ("quantile", "nanquantile")),
        *(call(name, x, 0.3, 1) for name in ("quantile.scalar", "nanquantile.scalar")),
        *(call(name, x, 2, 0, 1) for name in ("renorm", "renorm_")),
        *(call(name, x, 1) for name in ("cumsum_", "cumprod_")),
        call("glu_backward_jvp", x, x[..., : n // 2], x, x[..., : n // 2], x, 1),
        call("glu_jvp", x[..., : n // 2], x, x, 1),
        call("hash_tensor", x),
        call("linalg__powsum", x),
        call("norm.ScalarOpt_dim_dtype", x, 2, [1], False, dtype=torch.float64),
        call("norm.ScalarOpt_dtype", x, 2, dtype=torch.float64),
        {
            "_assert_async": (lambda x: (torch._assert_async(x), x)[1], q[:, 0] + 1),
            "_assert_async.msg": (lambda x: (torch._assert_async(x, "0"), x)[1], q[:, 0] + 1),
            "scatter_reduce prod, grad": (grad(product), x, x.argsort()),
            "allclose": (lambda x: x + torch.allclose(x, x), x),
            "scatter_reduce sum": (lambda x, i: x.scatter_reduce(1, i, x, "sum"), x, x.argsort()),
            "cov": (torch.cov, x),
            "glu, second order": (lambda x: jvp(glu_grad, (x,), (x,)), x),
            "segment_reduce": (segments, x, lengths),
            "segment_reduce, grad": (grad(lambda *args: segments(*args).sum()), x, lengths),
        },
    )


def histograms(batch: int, n: int) -> Cases:
    x = torch.rand(batch, n * n)
    points, edges = x.unflatten(1, (-1, 2)), x[:, :n].sort().values
    return merged(
        call("bincount", (x * n).long(), None, n),
        call("histc", x),
        call("histogram.bin_ct", x),
        call("histogram.bins_tensor", x, edges),
        {
            "histc, fixed range": (lambda x: x.histc(n, 0.1, 0.9), x),
            "histogramdd": (lambda x: torch.histogramdd(x, [8, 8]), points),
            "histogramdd.int_bins": (lambda x: torch.histogramdd(x, 8), points),
            "histogramdd.TensorList_bins": (
                lambda x, e: torch.histogramdd(x, [e, e]),
                points,
                edges,
            ),
        },
    )


def linalg(batch: int, n: int) -> Cases:
    a = torch.randn(batch, n, n)
    vector, stack = a[:, 0].clone(), a.view(batch, 4, n // 2, n // 2)
    sparse = torch.eye(n).to_sparse()
    points, tolerance = a[..., :8].clone(), torch.full((batch,), 1e-3)
    return merged(
        *(call(name, a) for name in ("linalg_lu", "tril_", "triu_")),
        call("_euclidean_dist", a, a),
        call("addbmm_", stack[:, 0], stack, stack),
        call("addmm_", a, a, a),
        call("addmv_", vector, a, vector),
        call("addr_", a, vector, vector),
        call("baddbmm_", stack, stack, stack),
        call("linalg_cond.p_str", a, "fro"),
        call("linalg_ldl_solve", *torch.linalg.ldl_factor(a + a.mT), points),
        call("linalg_lu_solve", *torch.linalg.lu_factor(a), a),
        call("linalg_matrix_rank", a, 1e-3),
        call("linalg_matrix_rank.tol_tensor", a, tolerance),
        call("linalg_pinv.rcond_tensor", a, tolerance),
        call("linalg_tensorsolve", a, vector),
        call("lu_solve", points, *torch.linalg.lu_factor(a)),
        call("lu_unpack", *torch.linalg.lu_factor(a), True, False),
        call("ormqr", *torch.geqrf(a), points),
        call("linalg_pinv", a, 1e-6),
        call("pdist", points[:, :16]),
        call("vander", vector, 4),
        {
            "cdist, grad": (grad(lambda x: torch.cdist(x, x + 1, 1).sum()), points),
            "matrix_rank, shared": (lambda t: torch.linalg.matrix_rank(a[0], atol=t), tolerance),
            "lu_unpack, all": (torch.lu_unpack, *torch.linalg.lu_factor(a)),
            "sparse.mm": (lambda a: torch.sparse.mm(sparse, a), a),
            "sparse.addmm": (lambda a: torch.sparse.addmm(a, sparse, a), a),
            "chain_matmul": (lambda a: torch.chain_matmul(a, a, a), a),
            "pinv": (lambda a, rtol: torch.linalg.pinv(a, rtol=rtol), a, tolerance),
            "pdist, grad": (grad(lambda x: torch.pdist(x).sum()), points[:, :16]),
        },
    )


def fft(batch: int, n: int) -> Cases:
    x, window = torch.randn(batch, n, n), torch.hann_window(64)
    stft = lambda x: torch.stft(x.flatten(), 64, window=window, return_complex=True)
    return merged(
        call("fft_ihfft2", x),
        call("fft_ihfftn", x),
        call("stft.center", x.flatten(1), 64, return_complex=True),
        {
            "stft": (stft, x),
            "istft": (lambda z: torch.istft(z, 64, window=window), torch.vmap(stft)(x)),
        },
    )


def factories(batch: int, n: int) -> Cases:
    end = torch.rand(batch)
    ends = {"Tensor_Tensor": (end, end), "Tensor_Scalar": (end, 2), "Scalar_Tensor": (2, end)}
    return merged(
        *(
            call(f"{op}.{name}", *args, n * n, dtype=torch.float64)
            for op in ("linspace", "logspace")
            for name, args in ends.items()
        ),
        {"linspace, float32": (lambda end: torch.linspace(0, end, n * n), end)},
    )
