"""Cases for rules.py: the ops whose stock rule is wrong for some inputs, or hides a loop."""

import torch
from tensor_cases import Cases, N, call, merged


def cases(batch: int) -> Cases:
    x, scalar = torch.rand(batch, N, N), torch.rand(batch)
    index = torch.randint(N, (batch, 4))
    factors = torch.linalg.lu_factor(x)
    ends = {"Tensor_Tensor": (scalar, scalar), "Tensor_Scalar": (scalar, 2)}
    ends["Scalar_Tensor"] = (2, scalar)
    return merged(
        *(call(f"{op}.int_Scalar", x, 1, index, 1.0) for op in ("index_fill", "index_fill_")),
        *(call(f"{op}.int_Tensor", x, 1, index, scalar) for op in ("index_fill", "index_fill_")),
        {"block_diag": (torch.block_diag, x, x)},
        call("_euclidean_dist", x, x),
        call("lu_unpack", *factors, True, False),
        call("linalg_lu_solve", *factors, x),
        {"pinv": (lambda a, rtol: torch.linalg.pinv(a, rtol=rtol), x, scalar / 100)},
        {"allclose": (lambda a: a + torch.allclose(a, a), x)},
        call("_prelu_kernel_backward", x, x, scalar),
        *(
            call(f"{op}.{name}", *args, N * N, dtype=torch.float64)
            for op in ("linspace", "logspace")
            for name, args in ends.items()
        ),
    )
