"""Spare the arctangents of which a model only takes sines and cosines, as of a slip angle."""

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import fold, ordered, rebuild


def without_arctangents(roots: Exprs) -> Exprs:
    """The same values by the addition theorems, if that leaves no such arctangent to compute."""

    def rewrite(node: Expr, *args: Expr) -> Expr:
        if node.op in ("sin", "cos") and _has_arctangent(args[0]):
            return _sine_and_cosine(args[0])[node.op == "cos"]
        return rebuild(node, *args)

    result = fold(roots.flat, {}, rewrite)
    if any(_is_arctangent(node) for node in ordered(result)):
        return roots
    return as_exprs(result).reshape(roots.shape)


def _is_arctangent(node: Expr) -> bool:
    return node.op == "atan2" and node.args[1].equals(1)


def _has_arctangent(angle: Expr) -> bool:
    return any(map(_is_arctangent, angle.args if angle.op in ("add", "sub") else [angle]))


def _sine_and_cosine(angle: Expr) -> tuple[Expr, Expr]:
    if _is_arctangent(angle):
        slope = angle.args[0]
        cosine = 1 / ops.sqrt(1 + slope * slope)
        return slope * cosine, cosine
    if not _has_arctangent(angle):
        return ops.sin(angle), ops.cos(angle)
    (sin_a, cos_a), (sin_b, cos_b) = map(_sine_and_cosine, angle.args)
    if angle.op == "sub":
        sin_b = -sin_b
    return sin_a * cos_b + cos_a * sin_b, cos_a * cos_b - sin_a * sin_b
