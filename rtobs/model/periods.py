"""Which states and sensors wrap, and after how much, as their units and equations show."""

import math
import re
from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from rtobs.base.errors import InputError
from rtobs.codegen.expr import Expr, Exprs, Value, constant
from rtobs.codegen.graph import fold, ordered, substitute, symbols_in
from rtobs.model.dynamics import Dynamics
from rtobs.model.linear import summands
from rtobs.model.spec import Sensor, Spec

NEARLY_A_TURN = 6.0 / math.tau
_TURNS = {
    r"rad|rads|radians?": math.tau,
    r"mrad|milliradians?": 1e3 * math.tau,
    r"[uµμ]rad|microradians?": 1e6 * math.tau,
    r"°|º|degs?|degrees?": 360.0,
    r"mdeg|millidegrees?": 360e3,
    r"cdeg|centidegrees?": 360e2,
    r"arcmin|arcminutes?": 21600.0,
    r"arcsec|arcseconds?": 1296e3,
    r"gon|grad|gradians?": 400.0,
    r"revs?|revolutions?|turns?|cycles?|rotations?": 1.0,
}
_NO_UNIT = ("", "1", "-")
_USUAL_COUNTS = (360.0, *(2.0**bits for bits in range(8, 33)))
_FEWEST_STDS = 8  # In a period, or noise alone would carry a sample to the next one.


class Periods:
    """`states` and `sensors` have 0 for what does not wrap, and `*_centres` their middle values.

    `equations` and `measures` are the model's, less each `%` or `wrap` that a period now stands
    for. What is ambiguous is left as written until `require_clear`, so that stored designs open.
    """

    def __init__(self, spec: Spec, dynamics: Dynamics, measures: Exprs, free: Exprs) -> None:
        self._doubts: list[str] = []
        self._nominal = {p: float(dynamics.samples[p][0]) for p in free}
        self.states, self.state_centres = np.zeros((2, len(dynamics.x)))
        self.sensors, self.sensor_centres = np.zeros((2, len(measures)))
        self.equations, self.measures = dynamics.equations.copy(), measures.copy()
        states = zip(dynamics.x, spec.states.values(), strict=True)
        self._spreads = {x: 2 * state.nominal_std for x, state in states if not state.angle}
        self._confined = set[Expr]()
        for i, (name, state) in enumerate(spec.states.items()):
            inner, period, centre = _counting(self.equations[i], dynamics.x[i])
            if dynamics.discrete[i] and period:
                self.equations[i], self.states[i], self.state_centres[i] = inner, period, centre
            elif state.angle:
                self.states[i] = turn_in(state.unit) or math.tau
                if not turn_in(state.unit) and state.unit.strip() not in _NO_UNIT:
                    self._doubts.append(
                        f"states.{name}.unit: a whole turn in {state.unit!r} is not known. Keep"
                        ' the angle in "rad", "deg" or "rev", and scale it in `measures`.'
                    )
            if state.range and np.ptp(state.range) < NEARLY_A_TURN * self.states[i]:
                self._confined.add(dynamics.x[i])
        self._turning = {x: float(p) for x, p in zip(dynamics.x, self.states, strict=True) if p}
        self._centres = dict(zip(dynamics.x, self.state_centres, strict=True))
        for j, (name, sensor) in enumerate(spec.sensors.items()):
            self.sensors[j] = self._sensor(j, f"sensors.{name}", sensor)
        keys = [*(f"states.{n}" for n in spec.states), *(f"sensors.{n}" for n in spec.sensors)]
        if self._turning.keys() - self._confined:
            for key, equation in zip(keys, [*self.equations, *self.measures], strict=True):
                self._check_turns(key, _replaced(equation, self._nominal))

    def require_clear(self) -> None:
        if self._doubts:
            raise InputError(self._doubts[0])

    def _sensor(self, j: int, key: str, sensor: Sensor) -> float:
        """The largest period that every jump of the reading, or of its prediction, is made of."""
        if not sensor.wraps:
            if sensor.angle:
                raise InputError(f"{key}: angle = true says that it wraps. Remove that, or wraps.")
            return 0.0
        written = _replaced(self.measures[j], self._nominal)
        inner, stated, self.sensor_centres[j] = _unwrapped(written)
        if stated and self._is_ripple(written, stated, sensor):
            self.sensor_centres[j] = 0.0
            return (turn_in(sensor.unit) or math.tau) * sensor.angle
        if not stated:
            self.sensor_centres[j] = self._centres.get(inner, 0.0)
        self.measures[j] = _unwrapped(self.measures[j])[0]
        turns = {}  # Of each term that wraps: its own period, and its factor.
        for term, weight in summands(inner).items():
            if turn := self._turning.get(term) or math.tau * _is_bearing(term):
                turns[term] = turn, abs(weight)
            elif term.op == "mul" and any(a.op == "floor" for a in term.args) and _is_ratio(term):
                self._doubts.append(f"{key}.measures: what follows % must be a constant.")
        jumps = [turn * factor for turn, factor in turns.values()]
        unit, plain = turn_in(sensor.unit), sensor.unit.strip() in _NO_UNIT
        if not jumps and not stated:
            if sensor.angle and not unit and not plain:
                self._doubts.append(
                    f"{key}.unit: a whole turn in {sensor.unit!r} is not known. Say where the"
                    ' reading wraps, as in measures = "x % 4096".'
                )
            return (unit or math.tau) * sensor.angle
        own, slack = stated or unit, 0.1 * sensor.noise_std
        if not own:
            own = next((n for n in _USUAL_COUNTS if abs(min(jumps) - n) < min(slack, n / 1e3)), 0)
        gears = [(turn, k) for turn, k in turns.values() if turn != 1 and _is_gear(k)]
        if not own and plain and gears:
            own = gears[0][0]
            if not sensor.angle and not _divides(min(jumps), own, 0.0):
                if not turns.keys() <= self._confined:
                    self._doubts.append(
                        f"{key}: it is unclear whether the reading wraps after {own:g}, as an angle"
                        f" behind a gear does, or after {min(jumps):g}, as a scaled one does. Set"
                        " angle = true for the first, or say where with %, as in"
                        f' measures = "({sensor.measures:.60}) % ({min(jumps) / own:.12g} *'
                        f' {"2 * pi" if own == math.tau else f"{own:g}"})".'
                    )
                return 0.0
        every = [own, *jumps] if own else jumps
        period = own if own and min(every) > own - slack else min(every)
        if not all(_divides(period, jump, slack) for jump in every) or (
            period < own and period < _FEWEST_STDS * sensor.noise_std
        ):
            if not turns.keys() <= self._confined:
                self._doubts.append(
                    f"{key}: its parts wrap after {' and '.join(f'{p:.9g}' for p in every)}, so a"
                    " reading depends on whole turns that the estimate does not keep. Check the"
                    " units and the ratio, or remove angle = true from the state so that it counts"
                    " its turns, and set it on the sensor."
                )
            return own
        return period

    def _is_ripple(self, written: Expr, period: float, sensor: Sensor) -> bool:
        """Whether what wraps is only a small term, beside noise or other states that do not."""
        terms = summands(written)
        inside = symbols_in(term for term in terms if term.op in ("floor", "nearest"))
        beside = [abs(terms[x]) * s for x, s in self._spreads.items() if x in terms.keys() - inside]
        return period < max([2 * sensor.noise_std, *beside])

    def _check_turns(self, key: str, equation: Expr) -> None:
        """Doubt an equation that a dropped turn would upset, unless it is only a spring."""
        nodes, pulling = ordered([equation]), []
        for x, period in self._turning.items():
            if x in self._confined or x not in nodes:
                continue
            gains = dict(zip(nodes, shifts(nodes, x, period), strict=True))
            for node in nodes:
                moved = [gain for arg in node.args if (gain := gains[arg])]
                waves = node.op in ("sin", "cos", "tan") and moved
                scaled = node.op in ("mul", "div") and moved and gains[node] is None
                if (
                    waves
                    and not _divides(math.tau / (1 + (node.op == "tan")), float(moved[0]), 0.0)
                ) or (scaled and key.startswith("sensors") and node in summands(equation)):
                    self._doubts.append(
                        f"{key}: it changes when {x} drops a whole turn of {period:g}. Check the"
                        f" unit of {x} (sin and cos take radians), give it a range of less than a"
                        " turn, or remove angle = true so that it counts its turns."
                    )
            pulling += [str(x)] * bool(gains[equation] and key.startswith("states"))
        if len(pulling) > 1:
            self._doubts.append(
                f"{key}: it jumps when one of {' and '.join(pulling)} drops a whole turn. Write"
                " their difference as wrap(a - b), make it a state, or remove angle = true."
            )


def turn_in(unit: str) -> float:
    """A whole turn in a unit such as "deg" or "rad (electrical)"; 0 if it is not an angle's."""
    words = [] if re.search(r"[/*]|°\s*[CFK]\b|deg\w*\s+[CFK]", unit) else _words(unit)
    found = (turn for w in words for names, turn in _TURNS.items() if re.fullmatch(names, w))
    return next(found, 0.0)


def _words(unit: str) -> list[str]:
    return re.findall(r"°|[^\W\d_]+", unit.lower())


def _counting(following: Expr, state: Expr) -> tuple[Expr, float, float]:
    """As `_unwrapped`, for a next value that wraps as a whole and carries the state's turns on."""
    shifted = following.op in ("add", "sub") and following.args[1].is_constant
    whole = following.args[0] if shifted else following
    period = _modulus(whole)
    if period <= 0 or shifts([whole.args[0]], state, period) != [period]:
        return following, 0.0, 0.0
    offset = summands(following - whole).get(constant(1), 0.0)
    centre = offset + period / 2 * any(node.op == "floor" for node in summands(whole.args[1]))
    return whole.args[0] + offset, period, centre


def _unwrapped(expression: Expr) -> tuple[Expr, float, float]:
    """A sum without its terms' `%` and `wrap`, the period that they had, and its middle value."""
    periods, centre, replaced = list[float](), 0.0, dict[Expr, Expr]()
    pending = [(expression, 1.0)]
    seen, wrapped = set[Expr](), set[Expr]()
    while pending:
        node, weight = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if modulus := _modulus(node):
            counted = node.args[1] if node.args[1].op != "mul" else node.args[1].args[1]
            replaced[node.args[1]] = 0 * node
            wrapped |= {t for t in summands(node.args[0]) if t.op == "symbol"}
            centre += 0.0 if periods or counted.op == "nearest" else weight * modulus / 2
            periods.append(abs(weight * modulus))
            pending.append((node.args[0], weight))
        elif node.op in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
            pending += [(arg, sign * weight) for sign, arg in zip(signs, node.args, strict=True)]
        elif node.op == "mul" and node.args[0].is_constant:
            pending.append((node.args[1], weight * node.args[0].data))
    if not periods or not all(_divides(min(periods), period, 0.0) for period in periods):
        return expression, 0.0, 0.0
    inner = _replaced(expression, replaced)
    if not wrapped <= summands(inner).keys():
        return expression, 0.0, 0.0  # It cancels, as in x - x % 5, which only rounds.
    return inner, min(periods), centre


def _replaced(expression: Expr, replaced: Mapping[Expr, Value]) -> Expr:
    result: Expr = substitute(np.array([expression]), replaced)[0]
    return result


def _modulus(node: Expr) -> float:
    """The b of `a % b`, or the turn of `wrap(a)`; 0 for any other node."""
    if node.op != "sub":
        return 0.0
    value, whole = node.args
    scaled = whole.op == "mul" and whole.args[0].is_constant
    size, count = (whole.args[0].data, whole.args[1]) if scaled else (1.0, whole)
    return size if count.op in ("floor", "nearest") and count.args[0] is value / size else 0.0


def _is_ratio(product: Expr) -> bool:
    """Whether it is b * floor(a / b)."""
    pairs = product.args, product.args[::-1]
    return any(f.op == "floor" and f.args[0].args[1:] == (b,) for f, b in pairs)


def _is_bearing(term: Expr) -> bool:
    """An atan2 that goes all the way round, unlike those of atan, asin, acos and an elevation."""
    if term.op != "atan2":
        return False
    y, x = term.args
    return not ({x.op, y.op} & {"sqrt", "abs"} or (x.is_constant and x.data > 0))


def _is_gear(factor: float) -> bool:
    """A short decimal or its inverse, unlike a change of scale such as 4096 / (2 pi)."""
    return any(_divides(1e-3, number, 0.0) for number in (factor, 1 / factor))


def _divides(period: float, jump: float, slack: float) -> bool:
    count = round(abs(jump) / period)
    return count > 0 and abs(abs(jump) - count * period) <= max(slack, 1e-14 * abs(jump))


def shifts(roots: Iterable[Expr], signal: Expr, period: float) -> list[Fraction | None]:
    """What each root gains when the signal gains a period; None if that is no plain constant."""
    start: dict[Expr, Fraction | None] = {signal: Fraction(period)}
    return fold(roots, start, _shift)


def _shift(node: Expr, *gains: Fraction | None) -> Fraction | None:
    known = [gain for gain in gains if gain is not None]
    if len(known) < len(gains):
        return None
    if not any(known):
        return Fraction(0)
    match node.op:
        case "add":
            return known[0] + known[1]
        case "sub":
            return known[0] - known[1]
        case "neg":
            return -known[0]
        case "mul" if node.args[0].is_constant:
            return Fraction(node.args[0].data) * known[1]
        case "floor" | "nearest" if is_whole(known[0], 1.0):
            return Fraction(round(known[0]))
        case "sin" | "cos" | "tan" if is_whole(known[0], math.tau):
            return Fraction(0)
    return None


def is_whole(shift: Fraction | None, period: float) -> bool:
    """A whole number of periods, to the last digits of a constant such as pi / 180."""
    if shift is None or not period:
        return shift == 0
    turns = shift / Fraction(period)
    return abs(turns - round(turns)) <= min(abs(turns), Fraction(1000)) / 2**50
