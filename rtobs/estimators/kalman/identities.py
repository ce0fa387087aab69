"""Identities that spare a filter some of its model's trigonometry."""

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import fold, ordered, rebuild, substitute
from rtobs.model import rotations
from rtobs.model.dynamics import Dynamics

LARGEST_RATIONAL_TURN = 4.0  # Radians in a step, up to which it is as exact as float32.


def without_arctangents(roots: Exprs) -> Exprs:
    """Take sines and cosines of arctangents, as of a slip angle, by the addition theorems.

    Nothing changes unless that leaves no such arctangent to compute.
    """

    def rewrite(node: Expr, *args: Expr) -> Expr:
        if node.op in ("sin", "cos") and _has_arctangent(args[0]):
            return _sine_and_cosine(args[0])[node.op == "cos"]
        return rebuild(node, *args)

    result = fold(roots.flat, {}, rewrite)
    if any(_is_arctangent(node) for node in ordered(result)):
        return roots
    return as_exprs(result).reshape(roots.shape)


def without_mirrored_sines(roots: Exprs) -> Exprs:
    """Take sin(b - a) from sin(a - b), as at the two ends of a spring, and cosines likewise."""
    angles = set[tuple[Expr, ...]]()

    def rewrite(node: Expr, *args: Expr) -> Expr:
        if node.op in ("sin", "cos") and args[0].op == "sub":
            a, b = args[0].args
            if (b, a) in angles:
                return -ops.sin(b - a) if node.op == "sin" else ops.cos(b - a)
            angles.add((a, b))
        return rebuild(node, *args)

    return as_exprs(fold(roots.flat, {}, rewrite)).reshape(roots.shape)


def with_rational_turns(roots: Exprs, dynamics: Dynamics) -> Exprs:
    """Make each half of a step's turn by Pade's form, with no root and no sine."""
    halves = [0.5 * turn for turn in dynamics.turns]
    exact = [entry for half in halves for entry in rotations.exp(half)]
    rational = [entry for half in halves for entry in rotations.rational_exp(half, 4)]
    pairs = zip(exact, rational, strict=True)
    return substitute(roots, {old: new for old, new in pairs if not old.is_constant})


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
