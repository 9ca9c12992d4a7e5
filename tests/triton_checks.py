"""Runs Triton kernels with no GPU: under Triton's interpreter, or as far as the compiler.

Both work inside this process, which TRITON_INTERPRET cannot do once torch has imported Triton.
"""

import collections
import contextlib
import functools
import re
import subprocess
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

from batchrules._ops.ctc.triton_ops import launches

SEVERAL = -1

# These two halve the interpreter's time. Its overflow checks only assert in debug mode.
_QUICK = interpreter.InterpreterOptions(sanitize_overflow=False)
_number_dtype = functools.cache(interpreter._get_np_dtype)


def _numpy_dtype(triton_type):
    return np.dtype(np.uint64) if triton_type.scalar.is_ptr() else _number_dtype(triton_type.scalar)


class Accesses:
    """Who has last written, or has read, each element of a buffer."""

    def __init__(self, count):
        self.program, self.barriers, self.thread = np.full((3, count), -2)

    def unordered(self, index, program, barriers, thread):
        """Whether nothing orders one of these accesses before the given ones."""
        theirs = self.program[index]
        others = (self.thread[index] != thread) | (thread == SEVERAL)
        ours = (self.barriers[index] == barriers) & others
        return np.where(theirs == program, ours, theirs != -2).any()

    def add(self, index, program, barriers, thread):
        theirs = self.program[index]
        rival = (self.barriers[index] == barriers) & (self.thread[index] != thread)
        self.thread[index] = np.where((theirs == program) & rival, SEVERAL, thread)
        self.program[index] = np.where((theirs == program) | (theirs == -2), program, SEVERAL)
        self.barriers[index] = barriers


class MemoryWatch:
    """Fails on an access outside a launch's tensors, and on two that would race on a GPU.

    The interpreter runs programs one after another and a program's threads in step, so a race
    changes no result there. Each element of a Triton tensor counts as a thread of its own, and
    every thread loads a scalar.
    """

    def __init__(self, args):
        self.barriers, self.buffers = 0, {}
        for t in args:
            if isinstance(t, torch.Tensor) and t.numel():
                count = 1 + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
                start, end = t.data_ptr(), t.data_ptr() + count * t.itemsize
                self.buffers[start, end] = t.itemsize, Accesses(count), Accesses(count)

    def access(self, pointers, mask, writes):
        active = np.broadcast_to(mask.data, pointers.data.shape).ravel().astype(bool)
        addresses = pointers.data.ravel()[active].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        spans = [span for span in self.buffers if span[0] <= low and high < span[1]]
        assert spans, "out of bounds"
        size, written, read = self.buffers[spans[0]]
        index = (addresses - spans[0][0]) // size
        thread = np.flatnonzero(active) if active.size > 1 else SEVERAL
        who = index, interpreter.interpreter_builder.grid_idx[0], self.barriers, thread
        assert not written.unordered(*who), "races with a write"
        if writes:
            assert not read.unordered(*who), "races with a read"
            assert len(np.unique(index)) == len(index), "two threads write one address"
        (written if writes else read).add(*who)

    @contextlib.contextmanager
    def watching(self):
        builder = interpreter.interpreter_builder
        load, store = builder.create_masked_load, builder.create_masked_store

        def watched_load(pointers, mask, *rest):
            self.access(pointers, mask, writes=False)
            return load(pointers, mask, *rest)

        def watched_store(pointers, value, mask, *rest):
            self.access(pointers, mask, writes=True)
            return store(pointers, value, mask, *rest)

        def barrier():
            self.barriers += 1

        with mock.patch.multiple(
            builder,
            create_masked_load=watched_load,
            create_masked_store=watched_store,
            create_barrier=barrier,
        ):
            yield


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _as_declared(arg, convert=interpreter._implicit_cvt):
    """The interpreter would ignore that our kernels declare their integers as tl.int64."""
    if isinstance(arg, int):
        return tl.tensor(interpreter.TensorHandle(np.array([arg], np.int64), tl.int64), tl.int64)
    return convert(arg)


def _splat(block, arg, splat=interpreter.interpreter_builder.create_splat):
    """The interpreter gives a comparison its operands' dtype, which 3.9 then refuses as a mask."""
    return splat(
        block, interpreter.TensorHandle(arg.data, tl.int1) if arg.data.dtype == bool else arg
    )


@contextlib.contextmanager
def interpreted():
    """Runs kernels on CPU tensors, under a MemoryWatch. Yields the names of those launched."""
    launched = []

    def run(kernel, *args, grid, warmup, **options):
        launched.append(kernel.__name__)
        core = interpreter._patch_lang(tl.sum.fn)  # what Triton's own functions call
        try:
            with MemoryWatch(args).watching(), np.errstate(all="ignore"):
                interpreter.GridExecutor(_rewritten(kernel.fn), kernel.arg_names, grid)(
                    *args, **options
                )
        finally:
            core.restore()

    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    with (
        mock.patch.multiple(jit.JITFunction, run=run, __call__=call),
        mock.patch.multiple(interpreter, _implicit_cvt=_as_declared, _get_np_dtype=_numpy_dtype),
        mock.patch.multiple(interpreter.interpreter_builder, options=_QUICK, create_splat=_splat),
    ):
        yield launched


@contextlib.contextmanager
def skipped():
    """Runs no kernel. Yields the names of those launched."""
    launched = []
    run = lambda kernel, *_, **__: launched.append(kernel.__name__)
    with mock.patch.object(jit.JITFunction, "run", run):
        yield launched


@contextlib.contextmanager
def compiled_for(capability):
    """Compiles each kernel as its launch would, but does not run it. Yields what was compiled.

    If a launch goes straight to a kernel compiled earlier, Triton must pick that one too.
    """
    kernels, launch = {}, jit.JITFunction.run
    gpu = types.SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def run(kernel, *args, grid, warmup, **options):
        compiled = launch(kernel, *args, grid=grid, warmup=True, **options)
        kernels[compiled.hash] = compiled

        def again(*args):
            assert launch(kernel, *args, grid=grid, warmup=True, **options) is compiled

        return collections.defaultdict(lambda: again)

    with (
        mock.patch.dict(launches._compiled),
        mock.patch.object(jit.JITFunction, "run", run),
        mock.patch.object(jit, "driver", types.SimpleNamespace(active=gpu)),
    ):
        yield kernels.values()


def resources(compiled, directory):
    """What a thread or a program takes, such as {"REG": 40, "STACK": 0}. Spills go on the stack."""
    path = directory / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(n) for name, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
