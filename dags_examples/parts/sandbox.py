"""Evaluate arithmetic for the trainer on this node, and refuse any other code."""

import ast
import operator

from wire import serve

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate(node):
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](evaluate(left), evaluate(right))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")


if __name__ == "__main__":
    serve("SANDBOX", lambda text: evaluate(ast.parse(text, mode="eval").body))
