"""Design a supervisor for a model, or name what stands in the way."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from scipy.linalg import eigh

from rtobs.base.errors import CheckFailed, InputError
from rtobs.base.floats import Floats
from rtobs.certificates.budget import budgeted_bounds
from rtobs.codegen.graph import symbols_in
from rtobs.estimators.supervisor.guarantee import SupervisorGuarantee, guarantee
from rtobs.estimators.supervisor.multipliers import Equation
from rtobs.estimators.supervisor.plant import SupervisedPlant
from rtobs.estimators.supervisor.proof import Jacobians, ProvedStage, enclose_jacobians, prove
from rtobs.estimators.supervisor.slopes import Slopes
from rtobs.estimators.supervisor.stored import (
    Cap,
    Channel,
    Misses,
    StageNumbers,
    SupervisorAlarm,
    SupervisorNumbers,
    Tube,
)
from rtobs.estimators.supervisor.synthesis import Solution, synthesise
from rtobs.frame.schedule import LARGEST_DEBT
from rtobs.model.detectability import hidden_at_each, require_detectable
from rtobs.model.linear import LinearForm
from rtobs.model.model import Model
from rtobs.model.noise import NOISE_BOUND_STDS
from rtobs.model.spec import Sensor, Spec
from rtobs.model.typical import span

# At level 1 the estimate may be this many of the observer's standard deviations away from it.
_REACH_STDS = 3.0
# An outlier of level 1 moves the observer by at most one of these; a robust loss must not follow.
_REACH_STDS_BEFORE_A_SAMPLE = 1.25
# Outliers in a row add up in the observer, while the level only shows the largest step.
_OUTLIERS_IN_A_ROW = 2.5
_ALARM_HEADROOM = 1.1
# So noise within its bounds can take the estimate 5 standard deviations from the observer.
_USUAL_CAP, _LEAST_CAP = 1.7, 1.0
_REPAYING_SHARE = 0.75
_GROWTH_FROM_MISSES = 1e4
_LEVEL_KEPT_BETWEEN_SAMPLES = 0.85

Channels = dict[int | None, Channel]
_MOST_TRIALS, _MOST_NAMED, _MOST_WORK = 24, 3, 500_000
_Remedies = Iterator[tuple[str, Spec]]


def design_numbers(model: Model) -> SupervisorNumbers:
    plant = SupervisedPlant(model)
    model = plant.model
    sampled = model.dynamics.sampled_jacobians
    changes, sensings = sampled(plant.change), sampled(model.measures)
    hidden = list[str]()
    if len(changes) and len(sensings):
        scale = np.maximum(model.noise.initial_std, plant.noise_bound(None))
        require_detectable(model.states, changes, sensings, scale)
        hidden = hidden_at_each(model.states, changes, sensings, scale)
    jacobians = enclose_jacobians(plant)
    channels = _channels(plant, jacobians)
    equations = _equations(channels)
    solution = synthesise(plant.stages, equations)
    if solution is None and hidden:
        raise CheckFailed(
            f"No certificate: at any one point, the sensors cannot see an error in"
            f" {', '.join(hidden)}, and so no fixed gain can shrink it. Add a sensor for that."
        )
    if solution is None:
        raise CheckFailed(_name_obstacle(model))
    weights = [np.linalg.inv(covariance) for covariance in solution.covariances]
    stages = [
        StageNumbers(
            weight=(weight + weight.T) / 2,
            multipliers=multipliers.tolist(),
            gain=model.precision.round(gain) if gain.size else None,
        )
        for weight, multipliers, gain in zip(
            weights, solution.multipliers, solution.gains, strict=True
        )
    ]
    numbers = SupervisorNumbers(
        contraction=solution.contraction,
        step=channels[None],
        sensors=[channels[j] for j in range(len(model.sensors))],
        stages=stages,
        misses=_misses(plant, solution),
        tube=_tube(plant, equations, solution),
        alarm=SupervisorAlarm(innovations=[1.0] * len(model.sensors), settling=0),
    )
    proved = prove(numbers, plant, jacobians)
    strict = guarantee(numbers, plant, proved)
    tube = numbers.tube.changed(cap=_cap(plant, numbers.tube, strict))
    numbers = numbers.changed(alarm=_alarm(plant, proved, strict), tube=tube)
    return _allowing_misses(numbers, plant, proved, strict)


def _channels(plant: SupervisedPlant, jacobians: Jacobians) -> Channels:
    channels = {}
    for sensor, jacobian in jacobians.items():
        bound = plant.noise_bound(sensor)
        std = bound / NOISE_BOUND_STDS if sensor is None else plant.model.noise.sensor_std[[sensor]]
        scale = std + jacobian.jumps / NOISE_BOUND_STDS
        channels[sensor] = Channel(slopes=Slopes.around(jacobian), noise_scale=scale.tolist())
    return channels


def _equations(channels: Channels) -> dict[int | None, Equation]:
    return {
        sensor: Equation(channel.slopes, np.array(channel.noise_scale), sensor is None)
        for sensor, channel in channels.items()
    }


def _is_solvable(model: Model) -> bool:
    with suppress(CheckFailed, InputError):
        plant = SupervisedPlant(model)
        equations = _equations(_channels(plant, enclose_jacobians(plant)))
        return synthesise(plant.stages, equations, any_will_do=True) is not None
    return False


def _misses(plant: SupervisedPlant, solution: Solution) -> Misses:
    growth, costs = solution.contraction**-_REPAYING_SHARE, [1] * len(plant.model.sensors)
    for index, (_, sensor) in enumerate(plant.stages):
        if sensor is not None:
            before, after = solution.covariances[index : index + 2]
            gained = eigh(before, after, eigvals_only=True)[-1] * (1 + 1e-6)
            costs[sensor] = max(costs[sensor], math.ceil(math.log(gained) / math.log(growth)))
    return Misses(growth=growth, costs=costs, limit=0)


def _tube(
    plant: SupervisedPlant, equations: dict[int | None, Equation], solution: Solution
) -> Tube:
    """Wide enough for an estimator that knows the truth: the observer's own error must fit."""
    model = plant.model
    reach, innovations = np.zeros(plant.size), np.zeros(len(model.sensors))
    fresh = [j for j, age in enumerate(model.sensor_delay) if plant.lag and not age]
    for (_, sensor), covariance in zip(plant.stages, solution.covariances, strict=True):
        present = covariance
        for _ in range(plant.lag):
            present = equations[None].covariance(present)
        stds = _REACH_STDS if sensor is None else _REACH_STDS_BEFORE_A_SAMPLE
        if sensor is not None and model.spec.sensors[model.sensors[sensor]].loss == "huber":
            stds *= _OUTLIERS_IN_A_ROW
        reach = np.maximum(reach, stds * np.sqrt(np.diag(present)))
        heard = [(j, present) for j in fresh] if sensor is None else [(sensor, covariance)]
        for j, error in heard:
            innovations[j] = max(innovations[j], equations[j].covariance(error).item())
    between = _LEVEL_KEPT_BETWEEN_SAMPLES ** (1 / max(model.sensor_every))
    return Tube(
        reach=reach.tolist(),
        innovation_scale=np.sqrt(innovations).tolist(),
        memory=min(max(solution.contraction**0.5, between), 1 - 2**-20),
        first_level=max(1.0, float((NOISE_BOUND_STDS * model.noise.initial_std / reach).max())),
    )


def _cap(plant: SupervisedPlant, tube: Tube, strict: SupervisorGuarantee) -> Cap | None:
    """Where the spec expects outliers, the filter needs room to ignore them, budget allowing."""
    spec, observer = plant.model.spec, strict.on_schedule.observer
    robust = any(sensor.loss == "huber" for sensor in spec.sensors.values())
    noise = plant.model.noise
    robust |= bool((noise.sensor_bound > 1.01 * NOISE_BOUND_STDS * noise.sensor_std).any())
    room = (0.999 * budgeted_bounds(plant.model) - observer.error) / tube.reach
    level = min(math.inf if robust else _USUAL_CAP, max(_LEAST_CAP, float(room.min())))
    limits = (_ALARM_HEADROOM * observer.heard).tolist()
    worthwhile = level < max(observer.heard / tube.innovation_scale) and max(limits) < plant.absurd
    return Cap(level=level, innovations=limits) if worthwhile else None


def _alarm(
    plant: SupervisedPlant, stages: list[ProvedStage], strict: SupervisorGuarantee
) -> SupervisorAlarm:
    """Wait until a large first error has shrunk to a hundredth of the noise."""
    observer, start = strict.on_schedule.observer, NOISE_BOUND_STDS * plant.model.noise.initial_std
    first = math.sqrt(1 + start @ stages[0].weight @ start)
    settling = math.ceil(math.log(100 * first) / -math.log(observer.decay))
    return SupervisorAlarm(
        innovations=(_ALARM_HEADROOM * observer.innovation).tolist(),
        settling=min(settling, LARGEST_DEBT),
    )


def _allowing_misses(
    numbers: SupervisorNumbers,
    plant: SupervisedPlant,
    stages: list[ProvedStage],
    strict: SupervisorGuarantee,
) -> SupervisorNumbers:
    """The largest debt that costs neither the cover of rounding nor much of the region."""
    for limit in _limits(numbers.misses):
        lenient = numbers.changed(misses=numbers.misses.changed(limit=limit))
        with suppress(CheckFailed):
            found = guarantee(lenient, plant, stages)
            if found.covers_rounding == strict.covers_rounding and _keeps_region(
                plant, found, strict
            ):
                return lenient
    return numbers


def _limits(misses: Misses) -> Iterator[int]:
    usual = int(math.log(_GROWTH_FROM_MISSES) / math.log(misses.growth))
    # A lost packet takes every sample of its step, so allow that and one sample more.
    limit = min(max(usual, sum(misses.costs) + max(misses.costs)), LARGEST_DEBT)
    while limit >= min(misses.costs):
        yield limit
        limit = limit * 2 // 3


def _keeps_region(
    plant: SupervisedPlant, found: SupervisorGuarantee, strict: SupervisorGuarantee
) -> bool:
    if found.start is None or strict.start is None:
        return True
    wanted: Floats = np.minimum(strict.start, 3 * plant.model.noise.initial_std)
    return bool((found.start >= wanted).all())


def _name_obstacle(model: Model) -> str:
    """Say why there is no certificate, by finding single changes that would give one."""
    # Each trial is a whole design, so a large model or a long cycle gets fewer.
    work = math.lcm(*model.sensor_every) * max(len(model.states), 5) ** 4
    trials = min(_MOST_TRIALS, max(2, _MOST_WORK // work))
    remedies = [*_faster(model), *_more_sensors(model), *_narrower(model)]
    working = (text for text, spec in remedies[:trials] if _is_solvable(Model(spec)))
    found = list(islice(working, _MOST_NAMED))
    problem = (
        "No certificate: no fixed gains shrink the error for every slope that the model can have."
    )
    if found:
        return f"{problem} Gains exist if you {'; or '.join(found)}."
    return (
        f"{problem} None of the changes tried was enough. The slopes vary with"
        f" {', '.join(_curved(model)) or 'nothing'}: narrow those ranges, or add sensors."
    )


def _faster(model: Model) -> _Remedies:
    for name, every in zip(model.sensors, model.sensor_every, strict=True):
        if every > 1:
            changed = _with(model.spec, "sensors", name, period=None)
            yield f"shorten sensors.{name}.period (tried: every step)", changed


def _narrower(model: Model) -> _Remedies:
    spec = model.spec
    for name in _curved(model):
        table = next(t for t in ("states", "inputs", "parameters") if name in getattr(spec, t))
        entry = getattr(spec, table)[name]
        if table == "states":
            middle, half = entry.nominal, entry.initial_std or 1.0
        elif table == "inputs":
            middle, half = 0.0, span(model.sized_inputs[name])[1]
        else:
            middle = entry.value
        if entry.range:
            low, high = entry.range
            middle = middle if table != "inputs" and low < middle < high else (low + high) / 2
            half = min((high - low) / 20, middle - low, high - middle)
        if middle - half < middle + half:
            unsized = {"typical": None} if table == "inputs" else {}
            changed = _with(spec, table, name, range=(middle - half, middle + half), **unsized)
            verb = "narrow" if entry.range else "set"
            yield (
                f"{verb} {table}.{name}.range (tried: [{middle - half:g}, {middle + half:g}])",
                changed,
            )


def _more_sensors(model: Model) -> _Remedies:
    for name, node, std in zip(model.states, model.x, model.noise.initial_std, strict=True):
        if not any(node is measure for measure in model.measures):
            sensor = Sensor(measures=name, noise_std=float(std or 1.0) / 10)
            sensors = {**model.spec.sensors, f"{name}_sensor_on_trial": sensor}
            yield f"add a sensor that measures {name}", model.spec.changed(sensors=sensors)


def _curved(model: Model) -> list[str]:
    """The signals in terms that are not linear in the state."""
    terms = LinearForm.of([*model.dynamics.equations, *model.measures], model.x).terms
    named = symbols_in(term for term in terms if not symbols_in([term]).isdisjoint(model.x))
    return [str(node) for node in (*model.x, *model.u, *model.p) if node in named]


def _with(spec: Spec, table: str, name: str, **changes: Any) -> Spec:
    entries = getattr(spec, table)
    return spec.changed(**{table: {**entries, name: entries[name].changed(**changes)}})
