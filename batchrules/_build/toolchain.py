"""The compiler, its flags, and the versions of torch that the C++ is known to build against."""

import os
import shlex
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

TESTED = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_TESTED = ", ".join(TESTED)
_TORCH = Path(torch.__file__).parent
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
# GCC spends a tenth of its time collecting garbage, unless it may keep 1 GB. Clang ignores this.
_FEWER_COLLECTIONS = ["--param=ggc-min-heapsize=1048576", "-Wno-unused-command-line-argument"]


class BuildError(ImportError):
    """The C++ library could not be built. The message says what to do."""


def minor() -> str:
    """Returns the version of the installed torch, such as "2.13"."""
    return ".".join(torch.__version__.split(".")[:2])


def warn_if_untested() -> None:
    if minor() not in TESTED:
        warnings.warn(
            f"batchrules is tested on torch {_TESTED}, not on {torch.__version__}. "
            "`python -m batchrules ledger` checks the rules on this version.",
            stacklevel=2,
        )


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("BATCHRULES_CXXFLAGS", ""))


def is_kernel(source: Path) -> bool:
    """csrc/kernels holds the arithmetic. The rest is glue, which -O1 compiles sooner."""
    return "kernels" in (source.parent.name, source.parent.parent.name)


def compile_flags(source: Path) -> list[str]:
    if is_kernel(source):
        vectors = _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
        speed = ["-O3", "-fopenmp-simd", *vectors]  # the pragma alone: no OpenMP runtime
    else:
        speed = ["-O1"]
    common = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-Wall", "-Wextra"]
    return [*common, *_FEWER_COLLECTIONS, *speed, *_user_flags()]


def include_flags(csrc: Path) -> list[str]:
    return ["-I", str(csrc), "-isystem", str(_TORCH / "include"), "-idirafter", str(csrc / "shim")]


def link_flags() -> list[str]:
    # No rpath: torch's libraries are loaded first, from whichever environment is running.
    return ["-shared", *_user_flags(), f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise BuildError(
        f"batchrules needs a C++20 compiler once, but {problem}. Install one (on Debian or Ubuntu: "
        "apt install g++) or point CXX at one, then run `python -m batchrules build`."
    )


def compiler_identity() -> str | None:
    """Returns text that changes when the compiler is swapped or upgraded, or None without one."""
    try:
        command = find_compiler()
    except BuildError:
        return None
    words = []
    for word in command:  # `ccache g++` names two programs
        if program := shutil.which(word):
            status = os.stat(program)
            words.append(f"{os.path.realpath(program)} {status.st_size} {int(status.st_mtime)}")
        else:
            words.append(word)
    return "\n".join(words)


def run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(
            f"{shlex.join(command)}\n{done.stderr[:6000]}\n"
            f"batchrules failed to compile against torch {torch.__version__}. It works with torch "
            f"{_TESTED} and a C++20 compiler such as GCC 12, which CXX can name."
        )
