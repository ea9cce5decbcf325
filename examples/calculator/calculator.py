"""A calculator that is safe to give to a model: it runs no code, and no number in it can grow large."""

import ast
import operator
from fractions import Fraction

MAX_CHARS = 200
MAX_NUMBER = 10**30  # for a numerator or a denominator
MAX_EXPONENT = 100
SIGNS = {ast.UAdd: operator.pos, ast.USub: operator.neg}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * / // % **, such as (12 + 5) * 3
    """
    if len(expression) > MAX_CHARS:
        raise ValueError(f"the expression is longer than {MAX_CHARS} characters")
    value = evaluate(ast.parse(expression.strip(), "expression", "eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            value = Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in SIGNS:
            value = SIGNS[type(sign)](evaluate(operand))
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            first, second = evaluate(left), evaluate(right)
            if isinstance(operation, ast.Pow) and (second.denominator != 1 or abs(second) > MAX_EXPONENT):
                raise ValueError(f"an exponent must be a whole number from -{MAX_EXPONENT} to {MAX_EXPONENT}")
            value = Fraction(OPERATORS[type(operation)](first, second))
        case _:
            raise ValueError(f"{ast.unparse(node)} is not arithmetic; use numbers, brackets and + - * / // % **")
    if max(abs(value.numerator), value.denominator) > MAX_NUMBER:
        raise ValueError("a number has more than 30 digits")
    return value
