"""What importing batchrules adds to importing torch: with an empty cache, and after that."""

import os
import subprocess
import sys
import tempfile

CODE = """
import time, torch
start = time.perf_counter()
import batchrules
print(time.perf_counter() - start)
"""


def import_seconds(cache: str) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    return float(subprocess.check_output([sys.executable, "-c", CODE], env=environment))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        seconds, used = import_seconds(cache), os.times()
        cpu_seconds = used.children_user + used.children_system  # importing torch included
        print(f"first import: {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU time")
        print(f"later imports: {min(import_seconds(cache) for _ in range(5)):.3f} s")
