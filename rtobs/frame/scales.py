"""For `precision = "fixed32"`: the scale of each signal, from the ranges of the spec."""

from collections.abc import Sequence
from dataclasses import replace

from rtobs.base.errors import InputError
from rtobs.codegen.expr import Expr
from rtobs.codegen.fixed.lowering import Quantised, quantise
from rtobs.codegen.fixed.scales import Scale
from rtobs.codegen.program import Program
from rtobs.frame.status import Status
from rtobs.model.entries import whole_name
from rtobs.model.model import Model
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import EVERYTHING, Interval

USUAL_BITS = 14  # Of a range, where no noise level tells more. Two such values make one product.
_GRAIN_OF_NOISE = 1 / 64


def require_ranges(model: Model, wrapping: Sequence[bool]) -> None:
    spec = model.spec
    states = zip(spec.states.items(), wrapping, strict=True)
    lacking = [f"states.{whole_name(n)}" for (n, s), wraps in states if not (s.range or wraps)]
    lacking += [f"inputs.{whole_name(n)}" for n, entry in spec.inputs.items() if not entry.range]
    if lacking:
        raise InputError(
            f"{', '.join(dict.fromkeys(lacking))}: fixed32 takes its scales from the ranges."
            " Add range = [low, high]."
        )


def scales_of_ranges(model: Model, bits: int = USUAL_BITS) -> list[Scale]:
    """Each state saturates at the ends of its range, unless it wraps."""
    space, grain = model.state_space, 2.0**-bits
    require_ranges(model, space.wraps.tolist())
    return [
        Scale.within(*state.range, grain * max(map(abs, state.range)))
        if state.range and not period
        else Scale.turning(period, grain * period / 2, centre)
        for state, period, centre in zip(
            model.spec.states.values(), space.periods.tolist(), space.centres, strict=True
        )
    ]


def in_fixed_point(
    program: Program,
    model: Model,
    states: Sequence[Scale],
    bits: int = USUAL_BITS,
    /,
    **fields: Sequence[Scale],
) -> Quantised:
    """`states` are the scales of the estimate, and `fields` those of the estimator's own state."""
    space, box = model.state_space, _box(model)
    finer = _nearness_to_zero(model) if model.sensors else 1.0
    states = [replace(scale, grain=finer * scale.grain) for scale in states]
    x = [
        Scale.turning(period, scale.grain, centre) if period else scale
        for scale, period, centre in zip(states, space.periods.tolist(), space.centres, strict=True)
    ]
    fineness = finer * 2.0**-bits / (4 if model.sensors else 1)
    u = [Scale.filling(box[node].magnitude, fineness * box[node].magnitude) for node in model.u]
    u = [replace(scale, rounds=not model.sensors) for scale in u]  # An observer corrects a bias.
    memories = [_memory(node, box) for node in model.memories]
    x0 = [replace(scale, may_be_missing=True) for scale in x]
    own = {
        "x": states,
        "held_u": [replace(scale, may_be_missing=False) for scale in u],
        "start": x0,
        "memories": memories,
        "memories_before": memories,
        **fields,
    }
    if program.labels.get("p"):
        limits = zip(model.settable.low.tolist(), model.settable.high.tolist(), strict=True)
        own["parameters"] = held = [_parameter(*ends, bits) for ends in limits]
        program.scales["p"] = [
            Scale(s.unit, s.grain, may_be_missing=True, error=s.error) for s in held
        ]
    y = [_sample(model, j, box) for j in range(len(model.sensors))]
    y = [replace(scale, grain=finer * scale.grain) for scale in y]
    program.scales |= {"x": x, "x0": x0, "u": u, "y": y}
    program.scales |= {f"s->{name}": scales for name, scales in own.items()}
    is_observer = bool(model.sensors)
    try:
        return quantise(program, int(Status.OUT_OF_RANGE), needs_errors=is_observer)
    except InputError:
        # A divisor may need its range. Only then is it worth the cycles to hold the arguments.
        u = [scale.clamped(*box[node]) for scale, node in zip(u, model.u, strict=True)]
        if not model.spec.controller_kind:  # Its certificate needs the estimate as it is.
            x = [scale.clamped(*box[node]) for scale, node in zip(x, model.x, strict=True)]
        held = [
            replace(s, low=s.read_within[0], high=s.read_within[1], may_be_missing=False) for s in u
        ]
        program.scales |= {"u": u, "x": x, "s->held_u": held}
        return quantise(program, int(Status.OUT_OF_RANGE), needs_errors=is_observer)


def _nearness_to_zero(model: Model) -> float:
    """A coefficient's rounding is a steady bias on a state that is far from zero, as in kelvins."""
    ranges = [state.range for state in model.spec.states.values() if state.range]
    shares = ((high - low) / abs(high + low) for low, high in ranges if low * high > 0)
    return min(shares, default=1.0)


def _box(model: Model) -> dict[Expr, Interval]:
    spec, space = model.spec, model.state_space
    ranges = [state.range for state in spec.states.values()]
    ranges += [entry.range for entry in spec.inputs.values()]
    pairs = zip((*model.x, *model.u), ranges, strict=True)
    box = {node: Interval(*ends) if ends else EVERYTHING for node, ends in pairs}
    box |= {node: model.dynamics.box[node] for node in model.p}
    for node, period, centre in zip(model.x, space.periods, space.centres, strict=True):
        if period:  # It goes all the way round, whatever its range.
            box[node] = Interval(centre - period / 2, centre + period / 2)
    for node, memory in model.memories.items():
        box[node] = value_range(memory.typical, box)
    return box


def _parameter(low: float, high: float, bits: int) -> Scale:
    typical = min(abs(low), abs(high)) if low * high > 0 else max(-low, high)
    scale = Scale.between(low, high, 2.0 ** (1 - bits) * typical)
    return replace(scale, error=scale.unit / 2)


def _memory(node: Expr, box: dict[Expr, Interval]) -> Scale:
    low, high = box[node]
    if not box[node].is_finite:
        raise InputError("estimator.precision: an argument of lowpass or first has no bound.")
    margin = 2.0**-10 * box[node].magnitude  # So that rounding alone sets no flag.
    scale = Scale.between(min(low, 0) - margin, high + margin, margin / 2**14, bits=29)
    return replace(scale, may_be_missing=True)


def _sample(model: Model, j: int, box: dict[Expr, Interval]) -> Scale:
    name, period = model.sensors[j], float(model.sensor_space.periods[j])
    grain, ends = _GRAIN_OF_NOISE * model.noise.sensor_std[j], model.spec.sensors[name].range
    if period and not ends:
        scale = Scale.turning(period, grain)
        return replace(scale, may_be_missing=True, error=scale.unit)
    values = Interval(-period, period) if period else value_range(model.measures[j], box)
    if not values.is_finite:
        raise InputError(f"sensors.{name}.measures: has no bound within the ranges; narrow them.")
    # A saturated sample must still be seen to lie beyond the sensor's own range.
    rails = [abs(end) for end in ends or () if abs(end) < float("inf")]
    return Scale.filling(max([values.magnitude + model.noise.sensor_bound[j], *rails]), grain)
