"""The expression language of `gpusample integrate`."""

import json
import os

import numpy as np
import pytest

from gpusample.cli import expression


def test_chained_comparison_evaluates_each_operand_once():
    class CountingVariables(dict):
        def __missing__(self, name):
            reads.append(name)
            return np.float64(0.5)

    reads = []
    (evaluate,) = expression.parse_expressions("(0 < " * 10 + "z" + " < 2)" * 10, ["z"])
    assert (evaluate(CountingVariables()), reads) == (True, ["z"])


@pytest.mark.parametrize(
    "template", ["(0 < {} < 2)", "(0 <= {} != 0 < 1)", "max({}, 0)", "clip({}, 0, 1)", "({} // 1)"]
)
def test_deep_nesting_is_not_exponential(run_command, device, template):
    text = "(z > -2)"
    for _ in range(60):
        text = template.format(text)
    _, out, _ = run_command("integrate", text, "--mean", "--json", "-n", 100, "--device", device)
    assert json.loads(out)["value"] == 1


def test_maximum_depth(run_command):
    assert run_command("integrate", "+".join("z" * 400), "-n", 100)[0] == 0
    assert "401 levels" in run_command("integrate", "+".join("z" * 401))[2]


@pytest.mark.parametrize(
    ("text", "symbol", "operand"),
    [
        ("1 & 2", "&", "1"),
        ("(z > 0) | x", "|", "x"),
        ("~z", "~", "z"),
        ("~z > 0", "~", "z"),
        ("(z > 0) & (x > 0) * 2", "&", "(x > 0) * 2"),
        ("sin(z > 0 and y)", "and", "y"),
        ("z or 2", "or", "z"),
    ],
)
def test_logical_operators_reject_numbers(run_command, text, symbol, operand):
    status, out, err = run_command("integrate", text)
    assert (status, out) == (2, "")
    assert f"{symbol!r} takes conditions, but {operand!r} is a number" in err
    assert f"({operand} != 0)" in err


@pytest.mark.parametrize(
    ("text", "distribution", "expected"),
    [
        ("-z**2", "uniform-sphere", -1 / 3),
        ("0 < z < 0.5, (x > 0) + (y > 0), (x > 0) & ~(y > 0)", "uniform-sphere", [0.25, 1, 0.25]),
        ("where(z > 0, max(z, 0.5), cos(pi))", "uniform-sphere", 0.3125 - 0.5),
        ("z > 0 and not x > 0 or y > 2", "uniform-sphere", 0.25),
        ("((x > 0) & (y > 0)) < (z > 0)", "uniform-sphere", 0.375),
        ("where(z > 0, x > 0, y > 0) | (not z)", "uniform-sphere", 0.5),
        ("w*w", "uniform-rotation", 0.25),
        ("2", "uniform-sphere", 2),
    ],
)
def test_expressions(run_command, device, text, distribution, expected):
    options = ("--mean", "--json", "--seed", 1, "-n", "1e5", "--device", device)
    result = json.loads(run_command("integrate", text, "--law", distribution, *options)[1])
    assert np.all(abs(np.subtract(result["value"], expected)) < 4 * np.array(result["stderr"]))


@pytest.mark.parametrize(
    "text",
    [
        "open('made', 'w')",
        "__import__('os').mkdir('made')",
        "z.real",
        "[z][0]",
        "(lambda: 1)()",
        "'z'",
        "z^2",
        "q",
        "sin",
        "z if x else y",
        "sin(x=1)",
    ],
)
def test_non_arithmetic_is_rejected_without_evaluation(run_command, text):
    status, out, err = run_command("integrate", text)
    assert (status, out, os.listdir()) == (2, "", [])
    assert "is not allowed in an expression" in err
