import gc
import re
import threading
import tomllib
import weakref
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from batchrules._build import toolchain
from batchrules._core import listeners, versions

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten


@pytest.mark.parametrize("op", [aten.add_.Tensor, aten.squeeze_.default, aten.__iand__.Tensor])
def test_an_op_that_writes_to_its_first_argument_is_in_place(op):
    assert versions.is_in_place(op)


@pytest.mark.parametrize(
    "op", [aten.add.Tensor, aten.add.out, aten.view.default, aten.__and__.Tensor]
)
def test_other_ops_are_not_in_place(op):
    assert not versions.is_in_place(op)


def test_no_other_file_compares_versions_of_torch():
    compares = re.compile(r"(__version__|minor\(\)) ?([<>=!]=?|\.startswith) ?[\"(]|TORCH_VERSION_")
    folders = ["batchrules", "csrc", "tests", "scripts", "examples", "benchmarks"]
    files = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".h", ".cpp")]
    found = {path.name for path in sources if compares.search(path.read_text())}
    assert found - {"versions.py", Path(__file__).name} == {"versions.h"}


def test_pip_accepts_just_the_tested_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (wanted,) = [r for r in map(Requirement, project["dependencies"]) if r.name == "torch"]
    assert tuple(wanted.specifier.filter(f"2.{minor}" for minor in range(100))) == toolchain.TESTED


def test_the_thread_state_holds_a_listener_for_just_as_long_as_it_listens():
    heard, references = [], []

    def listen():
        listener = lambda op: heard.append(op)
        references.append(weakref.ref(listener))
        with listeners.ops(listener):
            gc.collect()
            torch.vmap(torch.sin)(torch.ones(2))
        torch.vmap(torch.cos)(torch.ones(2))

    for thread in (threading.Thread(target=listen) for _ in range(2)):
        thread.start()
        thread.join()
    assert heard.count("aten::sin") >= 2 and "aten::cos" not in heard
    assert [listener() for listener in references] == [None, None]
