import subprocess
import sys

import pytest
import torch
from torch.func import vmap

import batchrules
from batchrules._core import registry
from batchrules.fallbacks import register


def kernels():
    """Where the dispatcher's kernels for our aten ops come from."""
    ops = [rule.op for rule in batchrules.rules() if rule.op.startswith("aten::")]
    dumps = {op: torch._C._dispatch_dump(op).splitlines() for op in ops}
    # Only batchrules.vmap turns this key on, to follow random draws, with the rules on or off.
    unused = "TESTING_ONLY_GenericWrapper"
    return {op: "\n".join(x for x in dump if unused not in x) for op, dump in dumps.items()}


def our_rule_runs():
    rule = lambda g: torch.ops.aten.slice_backward(g, [4], 0, 0, 3, 1)
    return vmap(rule)(torch.tensor([1.0, 2.0, 3.0]))[0].tolist() == [1, 1, 1, 0]


def test_importing_turns_the_rules_on_silently():
    code = "import batchrules; assert batchrules.is_enabled()"
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_the_first_vmap_does_not_put_torchs_rules_in_front_of_ours():
    code = """if True:
        import torch, batchrules
        dump = lambda: torch._C._dispatch_dump("aten::nll_loss_forward")
        before = dump()
        torch.vmap(torch.sin)(torch.ones(2))
        assert dump() == before"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_switch_is_safe_to_repeat():
    before = kernels()
    for _ in range(2):
        batchrules.disable()
        assert not batchrules.is_enabled() and not our_rule_runs()
    for eager in (True, False, False):
        batchrules.enable(eager)
        assert batchrules.is_enabled() and our_rule_runs()
    assert kernels() == before


def test_disable_leaves_no_kernel_of_ours_on_torchs_ops():
    batchrules.enable(eager=True)
    batchrules.disable()
    folders = registry.__file__.removesuffix("_core/registry.py"), "csrc/core/registry.cpp"
    assert [op for op, dump in kernels().items() if any(f in dump for f in folders)] == []


def test_disabled_nests_and_restores_the_switch_after_an_error():
    batchrules.enable(eager=True)
    before = kernels()
    with pytest.raises(ZeroDivisionError), batchrules.disabled():
        with batchrules.disabled():
            batchrules.enable()
        assert not batchrules.is_enabled() and not our_rule_runs()
        raise ZeroDivisionError
    assert kernels() == before


def test_overlapping_blocks_keep_the_rules_off_until_the_last_ends():
    first, second = batchrules.disabled(), batchrules.disabled()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not batchrules.is_enabled()
    second.__exit__(None, None, None)
    assert batchrules.is_enabled()


@pytest.fixture
def declining_rule():
    """Returns a user's op with a rule that declines, and the library that defines the op."""
    library = torch.library.Library("switch_test", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    handle = register("switch_test::twice", lambda *_: NotImplemented)
    yield library
    handle.remove()
    library._destroy()


def test_a_kernel_that_is_registered_with_the_rules_off_ends_its_ops_chain(declining_rule):
    with batchrules.disabled():
        declining_rule.impl("twice", lambda x: x * 3, "FuncTorchBatched")
    assert vmap(torch.ops.switch_test.twice)(torch.ones(2)).tolist() == [3, 3]


def test_an_op_with_a_rule_may_be_deleted_with_the_rules_off(declining_rule):
    with batchrules.disabled():
        declining_rule._destroy()
    assert our_rule_runs()


def test_rules_lists_each_op_with_its_family_and_language():
    listed = batchrules.rules()
    assert ("aten::slice_backward", "views", "C++") in listed
    assert ("aten::ctc_loss.Tensor", "ctc", "C++") in listed
    assert ("aten::multi_margin_loss", "losses", "Python") in listed
    with batchrules.disabled():
        assert batchrules.rules() == listed


def test_compile_caches_tell_the_states_of_the_switch_apart():
    tags = []
    for switch in (batchrules.disable, batchrules.enable, lambda: batchrules.enable(eager=True)):
        switch()
        tags.append(torch.compiler.config.cache_key_tag)
    assert tags[0] == "" and len(set(tags)) == 3
