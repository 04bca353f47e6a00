import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbuild.base.errors import Location, RecipeError
from kbuild.recipe.expr import evaluate, infer, kind_of, parse


def value(text, **names):
    return evaluate(parse(text, Location(None, text)), names.__getitem__)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("-7 // 2", -4),
        ("-7 % 2", 1),
        ("7 % -2", -1),
        ("cdiv(7, 2)", 4),
        ("cdiv(-7, 2)", -3),
        ("round_up(33, 32)", 64),
        ("next_pow2(0) + next_pow2(33) + prev_pow2(33)", 97),
        ("clamp(9, 1, 4)", 4),
        ("2**62 - 1 + 2**62", 2**63 - 1),
        ("1 < 2 <= 2", True),
        ("0 and 1 // 0", False),
        ("3 in (1, 3)", True),
        ("3 not in [1, 3]", False),
        ("sizeof(bf16) if f16 == 'f16' else 0", 2),
        ("7 / 2", 3.5),
        ("true and not false", True),
    ],
)
def test_values(text, wanted):
    assert (value(text), type(value(text))) == (wanted, type(wanted))
    assert infer(parse(text, Location(None, text)).tree, None) == kind_of(wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2**63", "does not fit in 64 bits"),
        ("9**9**9", "does not fit in 64 bits"),
        ("1 << 10**15", "does not fit in 64 bits"),
        ("2**62 * 2 // 4", "does not fit in 64 bits"),
        ("1 // 0", "division by zero"),
        ("cdiv(1.5, 2)", "needs integers"),
        ("'a' * 3", "is text"),
        ("f32 == 4", "is text"),
        ("__import__('os')", "unknown function"),
        ("(1).real", "not allowed"),
        ("[x for x in (1,)]", "not allowed"),
        ("lambda: 1", "not allowed"),
        ("1,000", "no commas"),
        ("1 # note", "unexpected character"),
        ("-" * 500 + "1", "nested too deeply"),
        ("min(1)", "takes 2 or more"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(RecipeError, match=message):
        value(text)


@given(st.text("01 9n+-*/%()<>=,.'[]&|~ifelsminax", max_size=16))
def test_any_text_gives_a_value_or_a_located_error(text):
    try:
        expr = parse(text, Location(None, text))
        expr.check_names({"n"})
        assert kind_of(evaluate(expr, {"n": 3}.__getitem__))
    except RecipeError as error:
        assert "^" in str(error)


@given(st.integers(-(2**31), 2**31), st.integers(-(2**31), 2**31).filter(bool))
def test_division_floors(a, b):
    assert value("a // b * b + a % b", a=a, b=b) == a
    assert value("cdiv(a, b)", a=a, b=b) == -(-a // b)
