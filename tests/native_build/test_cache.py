"""The build, on a few tiny sources that take no time to compile."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import time
import warnings

import pytest
import torch

from batchrules._build import cache, toolchain

fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "csrc"
    folder.mkdir()
    (folder / "value.h").write_text("constexpr int kValue = 7;\n")
    (folder / "precompiled.h").write_text("#include <cstddef>\n")
    export = 'extern "C" __attribute__((visibility("default")))'
    (folder / "a.cpp").write_text(
        f'#include "value.h"\n{export} int value() {{ return kValue; }}\n'
    )
    (folder / "kernels").mkdir()
    for name in ("b", "c", "d", "kernels/kernel"):
        (folder / f"{name}.cpp").write_text(f"{export} int {name[0]}() {{ return 0; }}\n")
    monkeypatch.setattr(cache, "CSRC", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return folder


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Lists the sources compiled so far. The compiler hangs while the file `hang` exists."""
    log, script = tmp_path / "log", tmp_path / "cxx"
    log.touch()
    script.write_text(
        f'#!/bin/sh\necho "$@" >> {log}\n'
        f'while [ -e {tmp_path}/hang ]; do sleep 0.05; done\nexec {shutil.which("c++")} "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return lambda: sorted(
        os.path.basename(w) for w in log.read_text().split() if w.endswith(".cpp")
    )


def value():
    return ctypes.CDLL(str(cache.library())).value()


def test_the_first_build_says_so_in_one_line_and_later_ones_are_silent(capsys):
    assert value() == 7
    assert capsys.readouterr().err.count("\n") == 1
    assert value() == 7
    assert capsys.readouterr() == ("", "")


def test_a_changed_header_recompiles_just_its_users(sources, compiled):
    value()
    (sources / "value.h").write_text("constexpr int kValue = 8;\n")
    assert value() == 8
    assert compiled() == ["a.cpp", "a.cpp", "b.cpp", "c.cpp", "d.cpp", "kernel.cpp"]


@pytest.fixture
def rules(sources):
    """Eight files that use the same private names, and a ninth that also exports one."""
    folder = sources / "rules"
    folder.mkdir()
    (folder / "total.h").write_text("#pragma once\ninline int total = 0;\n")
    for i in range(9):
        export = 'extern "C" [[gnu::visibility("default")]] int sum() { return total + kOwn; }\n'
        (folder / f"{i}.cpp").write_text(
            '#include "total.h"\nnamespace ours {\nnamespace {\n'
            f"constexpr int kOwn = {10**i};\nconst int added = total += kOwn;\n"
            f"}}  // namespace\n{export if i == 0 else ''}}}  // namespace ours\n"
        )
    return folder


def test_files_that_compile_together_keep_their_own_names_and_an_edit_rebuilds_one_unit(
    rules, compiled
):
    units = lambda: sum(name.startswith("unit-") for name in compiled())
    assert ctypes.CDLL(str(cache.library())).sum() == 111_111_112
    assert units() == 2 and len(compiled()) == 7
    (rules / "1.cpp").write_text((rules / "1.cpp").read_text().replace("= 10;", "= 20;"))
    assert ctypes.CDLL(str(cache.library())).sum() == 111_111_122
    assert units() == 3 and len(compiled()) == 8


def test_an_error_in_a_unit_names_its_own_file_and_line(rules):
    (rules / "5.cpp").write_text((rules / "5.cpp").read_text().replace("+= kOwn", "+= missing"))
    with pytest.raises(ImportError, match=r"rules/5\.cpp:5:"):
        cache.library()


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(torch, "__version__", "2.13.1"),
        lambda patch: patch.setenv("BATCHRULES_CXXFLAGS", "-DOTHER"),
        lambda patch: patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT"),
    ],
    ids=["torch", "flags", "cpu"],
)
def test_another_environment_gets_another_library(monkeypatch, change):
    monkeypatch.setitem(toolchain._VECTOR_FLAGS, "WIDE", ["-DWIDE"])
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "WIDE")
    first = cache.library()
    change(monkeypatch)
    assert cache.library() != first


def test_another_compiler_or_an_upgrade_compiles_everything_again(tmp_path, monkeypatch, compiled):
    with monkeypatch.context() as patch:
        patch.delenv("CXX")
        first = cache.library()
    second = cache.library()
    with (tmp_path / "cxx").open("a") as script:
        script.write("# a new version\n")
    assert len({first, second, cache.library()}) == 3
    assert compiled().count("a.cpp") == compiled().count("kernel.cpp") == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:900] + b"bad" + data[903:]],
    ids=["empty", "short", "changed"],
)
def test_damaged_files_and_no_others_are_built_again(compiled, damage):
    library = cache.library()
    for file in (library, *library.parent.glob("a-*.o")):
        file.write_bytes(damage(file.read_bytes()))
    assert value() == 7
    assert compiled() == ["a.cpp", "a.cpp", "b.cpp", "c.cpp", "d.cpp", "kernel.cpp"]


def test_processes_that_import_at_once_compile_once(compiled):
    processes = [fork.Process(target=value) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert compiled() == ["a.cpp", "b.cpp", "c.cpp", "d.cpp", "kernel.cpp"]


def test_a_killed_build_does_not_block_the_next(tmp_path, compiled):
    (tmp_path / "hang").touch()
    process = fork.Process(target=lambda: (os.setsid(), value()))
    process.start()
    while process.is_alive() and not (tmp_path / "log").read_text():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    (tmp_path / "hang").unlink()
    assert value() == 7
    assert not list((tmp_path / "cache" / "batchrules").glob("scratch-*"))


def test_an_unwritable_cache_falls_back_to_a_private_temporary_folder(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file, in which not even root can make a folder")
    assert cache.library().parent == tmp_path / f"batchrules-{os.getuid()}"
    assert "XDG_CACHE_HOME" in capsys.readouterr().err

    (tmp_path / f"batchrules-{os.getuid()}").chmod(0o777)
    with pytest.raises(ImportError, match="Set XDG_CACHE_HOME"):
        cache.library()


def test_a_missing_compiler_is_explained_and_a_built_library_needs_none(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(ImportError, match=r"'no-such-compiler'.*apt install g\+\+"):
            cache.library()
    value()
    monkeypatch.setenv("PATH", "")
    assert value() == 7


def test_a_failed_build_shows_the_error_and_the_versions_that_work(sources):
    (sources / "b.cpp").write_text("#error this is broken\n")
    with pytest.raises(ImportError, match=r"(?s)this is broken.*works with torch 2\.11"):
        cache.library()


def test_only_an_untested_torch_gets_a_warning(monkeypatch):
    with warnings.catch_warnings(action="error"):
        toolchain.warn_if_untested()
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    with pytest.warns(UserWarning, match=r"not on 2\.130\.0"):
        toolchain.warn_if_untested()
