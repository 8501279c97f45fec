import pytest

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.toolbox.computing import calculate


@pytest.mark.parametrize(
    "expression, value",
    [
        ("0.1 + 0.2 - 0.3", "0"),
        (" 2 * 2^100", str(2**101)),
        ("-7 // 2 + 7 % 4 / 8", "-3.625"),
        ("round(sqrt(2) * pi, 3)", "4.443"),
        ("comb(52, 5) + max(1, 2)", "2598962"),
        ("round(1.0001 ** 10000, 3)", "2.718"),
    ],
)
def test_arithmetic(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize(
    "expression, problem",
    [
        ("print(1)", "use only"),
        ("(1).real", "use only"),
        ("'a' * 3", "use only"),
        ("9 ** 9 ** 9", "too large"),
        ("factorial(10 ** 6)", "too large"),
        ("round(1, -10 ** 9)", "too large"),
        ("1e999", "too large"),
        ("1 / 0", "division by zero"),
        ("(-1) ** 0.5", "not real"),
        ("sqrt()", "argument"),
        ("2 +", "not an expression"),
        ("(" * 400 + "1" + ")" * 400, "not an expression"),
        ("1+" * 600, "at most"),
    ],
)
def test_what_is_not_small_arithmetic_is_refused(expression, problem):
    with pytest.raises(ToolError, match=problem):
        calculate(expression)
