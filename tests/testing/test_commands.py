import pytest

from batchrules.__main__ import main
from batchrules.testing._ledger import TORCH, Ledger, Xfail


def test_ledger_shows_what_changed_and_rewrites_only_when_asked(tmp_path, capsys):
    xfails = [Xfail(op, "vmap", "error", "a reason") for op in ("cos", "no_such_op", "sin")]
    path = tmp_path / "ledger.toml"
    path.write_text(before := Ledger((TORCH,), tuple(xfails)).dumps())
    command = ["ledger", "--only", "^sin$", "--file", str(path)]

    assert main(command) == 1
    output = capsys.readouterr().out
    assert "sin: vmap: no longer error" in output and "no_such_op: listed, but not" in output
    assert path.read_text() == before

    assert main([*command, "--write"]) == 0
    assert Ledger.load(path).xfails == (xfails[0],)
    assert main(command) == 0


def test_coverage_prints_stock_beside_ours(capsys):
    assert main(["coverage", "--only", "^(sin|select)$"]) == 0
    rows = capsys.readouterr().out.splitlines()
    assert "| transform | ok | fallback | error | wrong | crash | n/a |" in rows
    assert "| vmap | 2 -> 2 | 0 -> 0 | 0 -> 0 | 0 -> 0 | 0 -> 0 | 0 -> 0 |" in rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ledger", "--only", "("], "not a regular expression"),
        (["coverage", "--only", "no_such_op"], "matches no OpInfo entry"),
        (["ledger", "--file", "no_such_file.toml"], "no_such_file.toml"),
    ],
)
def test_bad_arguments_get_a_message(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
