from collections import Counter
from pathlib import Path

import pytest

import batchrules
from batchrules.__main__ import main
from batchrules._core import registry, schemas, slots, versions
from batchrules._core.chains import Stage

ROOT = Path(__file__).parents[2]
LINKS = [link for link in registry._links if link.stage != Stage.USER]


@pytest.mark.skipif(not versions.IS_REFERENCE, reason="others may lack an op")
def test_no_op_in_cpp_is_misspelt():
    assert [op for op, *_ in slots.links() if not schemas.find(op)] == []


def test_the_stages_alone_order_a_chain():
    counts = Counter((link.op, link.stage.name) for link in LINKS)
    assert [place for place, count in counts.items() if count > 1] == []


def test_each_link_names_a_file_that_exists():
    assert [link.file for link in LINKS if not (ROOT / link.file).is_file()] == []


def test_autocast_sees_a_call_before_an_intercept_takes_it_apart():
    def is_cast(op):
        return any(schemas.has_kernel(op, key) for key in ("AutocastCPU", "AutocastCUDA"))

    having = lambda stage: {link.op for link in LINKS if link.stage == stage}
    missed = set(filter(is_cast, having(Stage.INTERCEPT))) - having(Stage.AUTOCAST)
    assert missed <= {"aten::einsum"}  # its rule only calls it again, in another order


def test_rules_lists_every_link_in_order():
    families = [rule.family for rule in batchrules.rules() if rule.op == "aten::addmm"]
    assert families == ["autocast", "products", "empty_batch", "products", "products"]


@pytest.mark.parametrize("name", ["aten::addmm", "addmm", "torch.ops.aten.addmm.default"])
def test_explain_prints_the_chain_with_each_links_file(name, capsys):
    assert main(["explain", name]) == 0
    op, *links, stock = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert op == ["aten::addmm"] and stock[0] == "stock"
    stages = ["autocast", "intercept", "empty_batch", "decompose", "batch"]
    assert [link[0] for link in links] == stages
    assert links[-1][1:] == ["products", "C++", "csrc/rules/products.cpp"]


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("einsum", "only if path is batched or set"),
        ("vander", "only if a vmap is active"),
        ("max_pool2d_with_indices", "only if a tensor has 131072 elements in the batch"),
        ("conv_tbc", "only if beyond_plain_gradient() in csrc/rules/call_tests.cpp holds"),
        ("native_layer_norm", "only if a derivative is taken: over_forward or third_order"),
    ],
)
def test_explain_shows_what_a_call_must_meet_to_reach_a_link(name, condition, capsys):
    main(["explain", name])
    assert condition in capsys.readouterr().out


def test_explain_puts_a_users_rule_first_with_its_line(capsys):
    with batchrules.fallbacks.register("aten::addmm", lambda *args, **kwargs: NotImplemented):
        main(["explain", "addmm"])
    first = capsys.readouterr().out.splitlines()[1].split()
    assert first[0] == "user" and "test_chains.py:" in first[3]


def test_explain_suggests_what_a_misspelt_name_may_mean(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "adddmm"])
    assert "Did you mean aten::addmm" in capsys.readouterr().err
