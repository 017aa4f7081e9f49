"""Formulas of time, as text. They are read as arithmetic and never run as code, so a file may hold them."""

import ast
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_LONGEST = 500  # characters
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OF_ONE = {name: getattr(jnp, name) for name in ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "abs")}
_FUNCTIONS = {1: _OF_ONE, 2: {"min": jnp.minimum, "max": jnp.maximum}}


def evaluate(text: str, time: Array) -> Array:
    """A formula such as "0.01 * sin(2 * pi * t)^2"."""
    try:
        if len(text) > _LONGEST:
            raise SyntaxError
        return _value(ast.parse(text.strip().replace("^", "**"), mode="eval").body, time)
    except (SyntaxError, ValueError, OverflowError, RecursionError):
        functions = ", ".join(name for group in _FUNCTIONS.values() for name in group)
        raise ValueError(
            f"motion has {text!r:.80}, which is no formula; write one of at most {_LONGEST} characters from "
            f"numbers, t, pi, + - * / % ^, brackets and {functions}"
        ) from None


def _value(node: Any, time: Array) -> Array:
    match node:
        case ast.Constant(value=int() | float() as number):
            return jnp.asarray(float(number), time.dtype)
        case ast.Name(id="t"):
            return time
        case ast.Name(id="pi"):
            return jnp.asarray(np.pi, time.dtype)
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int() as power)) if power < 100:
            return _value(node.left, time) ** power  # which has a slope at zero and below it too
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(node.left, time), _value(node.right, time))  # type: ignore[operator]
        case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(node.operand, time))  # type: ignore[operator]
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS.get(
            len(args), ()
        ):
            return _FUNCTIONS[len(args)][name](*(_value(x, time) for x in args))
    raise SyntaxError
