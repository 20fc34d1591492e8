import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelgrad import InputError
from modelgrad.controllers.expression import MAX_DEPTH, MAX_LENGTH, parse

X, Y = np.array([-2.0, 0.5, 3.0]), np.array([4.0, 1.0, 0.25])
COLUMNS = {"x": X, "y": Y, "flow (l/min)": Y, "µ": X}
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def value(text):
    return parse(text, list(COLUMNS))({n: torch.tensor(v) for n, v in COLUMNS.items()}).numpy()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-(x - 1)**2 - 0.5 * y", [-11, -0.75, -4.125]),
        ("-x**2", [-4, -0.25, -9]),
        ("y**0.5 + 2**x", [2.25, 1 + 2**0.5, 8.5]),
        ("max(x, 0, y / 2)", [2, 0.5, 3]),
        ("clip(x, -1, y)", [-1, 0.5, 0.25]),
        ("0 < x <= 0.5", [0, 1, 0]),
        ("(x > 0) - (y > 2)", [-1, 1, 1]),
        ("x if y > 1 else -x", [-2, -0.5, -3]),
        ("cos(pi * y * 4) * sqrt(y)", [2, 1, -0.5]),
        ("'flow (l/min)' + µ", [2, 1.5, 3.25]),
        ("  x +\n y ", [2, 1.5, 3.25]),
        ("3", [3, 3, 3]),
    ],
)
def test_known_values(text, expected):
    np.testing.assert_allclose(value(text), expected)


def test_a_distance_has_a_finite_slope_at_zero():
    x = torch.zeros(1, requires_grad=True)
    parse("-sqrt(x**2)", ["x"])({"x": x}).backward()
    assert x.grad == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xx + 1", "Did you mean 'x'"),
        ("'flow l/min'", r"Did you mean 'flow \(l/min\)'"),
        ("sqr(x)", "Did you mean 'sqrt'"),
        ("x ^ 2", r"power with \*\*"),
        ("flow (l/min) 2", "in quotes"),
        ("", "not an expression"),
        ("x\0", "not an expression"),
        ("max(x)", "2 or more"),
        ("abs(x, y)", "takes 1"),
        ("1e99 * x", "too large"),
        ("__import__('os')", "unknown"),
        ("x.real", "cannot use 'x.real'"),
        ("x[0]", "cannot use"),
        ("(lambda: x)()", "cannot use"),
        ("[x for x in y]", "cannot use"),
        ("abs(x, out=y)", "cannot use"),
        ("x == 1", "cannot use"),
        ("2j", "cannot use"),
        ("x" + " " * MAX_LENGTH, "limit"),
        ("-" * MAX_DEPTH + "x", "nested"),
        ("-" * 1999 + "x", "nested|not an expression"),
        ("(" * 900 + "x" + ")" * 900, "not an expression"),
    ],
    ids=lambda each: repr(each[:20]),
)
def test_what_is_refused_and_why(text, message):
    with pytest.raises(InputError, match=message):
        value(text)


def test_a_tower_of_powers_is_only_infinite():
    assert np.isinf(value("9**9**9**9")).all()


def _combined(parts):
    def binary(form, function):
        return st.tuples(parts, parts).map(
            lambda p: (form.format(p[0][0], p[1][0]), function(p[0][1], p[1][1]))
        )

    def unary(form, function):
        return parts.map(lambda p: (form.format(p[0]), function(p[1])))

    return st.one_of(
        binary("({} + {})", np.add),
        binary("({} - {})", np.subtract),
        binary("({} * {})", np.multiply),
        binary("min({}, {})", np.minimum),
        unary("(-{})", np.negative),
        unary("abs({})", np.abs),
        unary("tanh({})", np.tanh),
        unary("({} / 4)", lambda a: a / 4),
    )


NUMBERS = st.integers(0, 40).map(lambda n: (str(n / 4), np.full(3, n / 4)))
LEAVES = st.sampled_from([("x", X), ("y", Y), ('"flow (l/min)"', Y)]) | NUMBERS


@seeded
@given(st.recursive(LEAVES, _combined, max_leaves=10))
def test_any_formula_agrees_with_numpy(formula):
    text, expected = formula
    np.testing.assert_allclose(value(text), expected, rtol=1e-9, atol=1e-9)


WORDS = ["x", "y", "1", "2.5", "abs", "max", " if ", " else ", "**", *"+-*/<>(),.'[]:=_\\# "]


@seeded
@given(st.text(max_size=20) | st.lists(st.sampled_from(WORDS), max_size=10).map("".join))
def test_any_text_gives_a_number_for_each_row_or_an_input_error(text):
    with contextlib.suppress(InputError):
        assert value(text).shape == (3,)
