"""Declares and launches a kernel. On a GPU, launches are most of the time of a small call."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

_compiled: dict[tuple[Any, ...], Any] = {}


class Kernel:
    """`triton.jit`, without a new compilation for each size that is 1 or a multiple of 16.

    Sizes, strides and flags are declared tl.int64, so that every offset has 64 bits. Only the
    number of a frame, a position or a class may have 32. The dtype of the first argument must
    decide those of the other tensors.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.annotation is not tl.constexpr]
        self._jitted = triton.jit(
            function, do_not_specialize=names, do_not_specialize_on_alignment=names
        )

    def launch(
        self,
        programs: int,
        args: tuple[Any, ...],
        constants: tuple[Any, ...] = (),
        threads: int = 128,
    ) -> None:
        """On the current device. `constants` are the last arguments, and decide `threads`.

        To find a compiled kernel, Triton looks at every argument. That is done only once here.
        """
        key = self, args[0].device, args[0].dtype, constants
        if (compiled := _compiled.get(key)) is not None:
            compiled[programs, 1, 1](*args, *constants)
        else:
            # Without `maxnreg`, the assembler spills registers to fit in more programs.
            options = {"num_warps": threads // 32, "maxnreg": 255, "enable_fp_fusion": True}
            _compiled[key] = self._jitted[programs,](*args, *constants, **options)
