"""A program that has every operation of the compiler."""

from rtobs.codegen import ops
from rtobs.codegen.expr import REAL, symbol
from rtobs.codegen.numeric import Curve
from rtobs.codegen.program import Program

CURVE = Curve((-2.0, -1.0, 0.5, 1.0, 3.0, 4.0), (1.0, 0.0, 2.0, 2.5, -1.0, 0.0))


def every_operation(a, b):
    whole = ops.select(a < b, 7, -3) * 5 - 1
    return [
        a * b + a / b - (a - b) * -b,
        ops.sqrt(a),
        ops.select((a <= b) & ~(a > 1) | ops.is_nan(b), abs(a), -b),
        ops.minimum(a, b) + ops.maximum(a, 0.5) * ops.sign(b),
        ops.floor(a * 3),
        ops.wrap(b),
        ops.sin(a) + ops.cos(b),
        ops.tan(a),
        ops.atan2(a, b),
        ops.exp(a) + ops.log(abs(b)) + ops.tanh(a),
        ops.power(abs(a), b) + ops.power(b, -3) + ops.power(abs(b), 1.5),
        ops.interp(CURVE, a),
        ops.cast(((whole << 2) >> 1) ^ -whole, REAL),
    ]


def operations_program(precision):
    program = Program("every", precision)
    count = len(every_operation(symbol("a"), symbol("b")))
    program.function(
        "run", lambda v, r: r.write(every_operation(*v.read())), {"v": 2}, {"r": count}
    )
    return program
