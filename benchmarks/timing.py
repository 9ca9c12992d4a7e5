"""Interleaved timing, memory readings and table printing, shared by the benchmarks."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def best_times(
    contenders: Mapping[str, Callable[[], object]], seconds: float = 2.0, min_rounds: int = 5
) -> dict[str, float]:
    """The best time of each, in seconds. They take turns, so that noise meets all of them alike."""
    for run in contenders.values():
        run()
    wait_for_gpu()
    best = dict.fromkeys(contenders, float("inf"))
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name, run in contenders.items():
            # A quick one repeats, so that it is not always timed on caches that another has filled.
            turn_ends = time.perf_counter() + 0.005
            while (start := time.perf_counter()) < turn_ends:
                run()
                wait_for_gpu()
                best[name] = min(best[name], time.perf_counter() - start)
        rounds += 1
    return best


def process_bytes(field: str) -> int:
    """Reads this process's resident memory: "VmRSS" for its size now, "VmHWM" for its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def print_header(*names: str) -> None:
    print_row(names)
    print("|---" * len(names) + "|")


def print_row(cells: Iterable[object]) -> None:
    """One row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
