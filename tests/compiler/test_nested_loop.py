"""A nested loop, its stack and its packs give NumPy's results on every back end."""

import math

import numpy as np
import pytest

import gpusample as gs
from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.loop_evaluation import run_loop
from gpusample.compiler.nested_loop import (
    STACK_SENTINEL,
    Effects,
    NestedLoop,
    load_stack,
    trace_block,
)
from gpusample.compiler.ops import Op
from gpusample.compiler.packs import (
    load_pack,
    reduce_min,
    reduce_sum,
    sort_descending,
    unpack_elements,
)
from tests.support.formulas import build_formula, evaluate_formula

ROWS = np.random.default_rng(1).integers(0, 9, (200, 4), np.uint32)
TABLE = LookupTable(ROWS.ravel(), DType.UINT32)
UINT32 = np.dtype(np.uint32)


def build_loop(names, *functions):
    variables = dict.fromkeys(names, DType.UINT32)
    blocks = tuple(trace_block(x, variables, DType.FLOAT32, [TABLE]) for x in functions)
    return NestedLoop(tuple(variables), tuple(variables.values()), blocks, stack_size=8)


def advance_fibonacci(state, tables):
    assignments = {"a": state.b, "b": state.a + state.b, "count": state.count - 1}
    return Effects(assignments, {0: state.count > 1})


def push_sorted_row(state, tables):
    pack = load_pack(tables[0], state.row, UINT32)
    assignments = {"total": reduce_sum(pack + 1), "lowest": reduce_min(pack), "row": 4}
    return Effects(assignments, {1: True}, push=(state.digits + 1, sort_descending(pack)))


def pop_digit(state, tables):
    entry = load_stack(state.row)
    has_digit = entry != STACK_SENTINEL
    digits = np.where(has_digit, state.digits * 10 + entry, state.digits)
    return Effects({"digits": digits, "row": state.row - 1}, {1: has_digit})


FIBONACCI = build_loop(("a", "b", "count"), advance_fibonacci)
DIGITS = build_loop(("row", "total", "lowest", "digits"), push_sorted_row, pop_digit)


def compute_fibonacci(count):
    return run_loop(FIBONACCI, [TABLE], count > 0, {"a": 0, "b": 1, "count": count}).a


def run_both_loops(row):
    initial_state = {"row": row, "total": 0, "lowest": 0, "digits": 0}
    state = run_loop(DIGITS, [TABLE], row == row, initial_state)
    elements = unpack_elements(load_pack(TABLE, row, UINT32))
    return compute_fibonacci(state.total - 4), state.lowest, state.digits, *elements


def get_fibonacci_numbers(indices):
    return np.rint(((1 + math.sqrt(5)) / 2) ** indices / math.sqrt(5))


def test_loops_in_a_fill(device):
    formula = build_formula(run_both_loops, [DType.UINT32], DType.UINT32)
    actual = evaluate_formula(device, formula, [np.arange(len(ROWS), dtype=np.uint32)], 7)
    digits = np.sort(ROWS) @ [1000, 100, 10, 1]
    expected = [get_fibonacci_numbers(ROWS.sum(axis=1)), ROWS.min(axis=1), digits, *ROWS.T]
    np.testing.assert_array_equal(actual.T, expected)


def test_values_survive_the_stages_of_a_step():
    """Floats, conditions and the stream's state are computed before a loop, and read after it."""

    def start(p, rng):
        p.total = 0.0

    def step(p, rng, tallies):
        u = rng.random()
        is_low = u < 0.5
        first = compute_fibonacci(np.where(is_low, 0, 6 * u).astype(np.uint32))
        second = compute_fibonacci(first + (9 * rng.random()).astype(np.uint32))
        p.total += np.where(is_low, u, first.astype(float)) + second.astype(float)
        p.stop(rng.random() < 0.3)

    actual, expected = (
        gs.Sampler(1, device=device).sample_walks(start, step, 333)["total"]
        for device in ("cpu", "numpy")
    )
    np.testing.assert_allclose(actual, expected, 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_fma_has_an_exact_product(dtype):
    epsilon = np.finfo(dtype).eps
    assert Op.FMA.evaluate(1 + epsilon, 1 - epsilon, dtype(-1)) == -(epsilon**2)
