"""Defines the `describe_sql`, `query_sql`, `run_python` and `calculate` tools.

`calculate` walks the parsed expression, so no code runs, and no number grows past a fixed size.
"""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.sandbox import Sandbox
from grpo_jax.tools.sql import SqlDatabase, SqlEnvironment, is_database
from grpo_jax.types import InputError

_Number = Fraction | float  # Exact for as long as it can be.

_MAX_ROWS = 50
_MAX_CHARS = 1000
_MAX_BITS = 10_000
_MAX_COUNTED = 1000  # The argument of a factorial, and the digits that are rounded to.
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SIGNS: dict[type, Callable[..., Any]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}


class Sql:
    """Offers read-only tools over one SQLite file."""

    def __init__(self, file: str | Path, seconds: float) -> None:
        if not is_database(file := Path(file).expanduser()):
            raise InputError(f"{file} is not a SQLite database.")
        self._tools = SqlEnvironment({"": SqlDatabase(file, seconds)}, _MAX_ROWS)

    def describe_sql(self, table: str = "") -> str:
        """List the database's tables, or one table's columns."""
        return self._tools.schema("", table) if table else self._tools.tables("")

    def query_sql(self, sql: str) -> str:
        """Run a SQLite SELECT."""
        return self._tools.query("", sql)


@dataclass(frozen=True)
class Python:
    """Runs each call in a new interpreter, since the callers may be different episodes."""

    sandbox: Sandbox

    async def run_python(self, code: str) -> str:
        """Run Python, and get what it prints. Nothing is kept between calls."""
        async with self.sandbox.interpreter() as python:
            result = await python.run(code)
        if result.is_error:
            raise ToolError(result.text)
        return result.text


def calculate(expression: str) -> str:
    """Work out arithmetic, with sqrt, log, sin, round, factorial, comb, gcd and the like."""
    if len(expression) > _MAX_CHARS:
        raise ToolError(f"give at most {_MAX_CHARS} characters")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
        is_whole = isinstance(value, Fraction) and value.denominator == 1
        return str(value) if is_whole else f"{float(value):.15g}"
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError("that is not an expression") from None
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("a number is too large") from None
    except (ValueError, TypeError) as error:
        raise ToolError(str(error)) from None


def _value(node: ast.expr) -> _Number:
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return _bounded(Fraction(str(_bounded(number))))  # So that 0.1 is a tenth.
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _bounded(_OPERATORS[type(sign)](_value(left), _value(right)))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _bounded(_FUNCTIONS[name](*(_plain(_value(a)) for a in arguments)))
    raise ToolError(f"use only numbers, + - * / // % **, pi, e and {', '.join(_FUNCTIONS)}")


def _bounded(value: Any) -> _Number:
    if isinstance(value, complex):
        raise ValueError("the result is not real")
    value = Fraction(value) if isinstance(value, int) else value
    if _bits(value) > _MAX_BITS if isinstance(value, Fraction) else not math.isfinite(value):
        raise OverflowError
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _plain(value: _Number) -> _Number | int:
    return int(value) if isinstance(value, Fraction) and value.denominator == 1 else value


def _power(base: _Number, exponent: _Number) -> Any:
    """Returns base ** exponent, in floating point where the exact result would be too long."""
    if isinstance(base, Fraction) and _bits(base) * math.fabs(exponent) <= _MAX_BITS:
        return base**exponent
    return float(base) ** float(exponent)


def _counting(function: Callable[..., Any], free: int = 0) -> Callable[..., Any]:
    """Returns `function` with a limit on each argument after the first `free`."""

    def limited(*arguments: _Number) -> Any:
        if any(math.fabs(argument) > _MAX_COUNTED for argument in arguments[free:]):
            raise OverflowError
        return function(*arguments)

    return limited


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil gcd"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    **{f.__name__: _counting(f) for f in (math.factorial, math.comb, math.perm)},
    "round": _counting(round, free=1),
    "abs": abs,
    "min": min,
    "max": max,
}
