"""What a kind of estimator must provide, and the list of kinds."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import BeforeValidator, SerializeAsAny

from rtobs.base.errors import InputError, suggest
from rtobs.base.records import Record
from rtobs.certificates.claim import Claim
from rtobs.codegen.precision import PrecisionName
from rtobs.codegen.program import Program
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model
from rtobs.model.spec import HUBER_THRESHOLD

# Each is imported only when it is used, since start-up time is mostly imports.
KINDS = {
    "luenberger": "rtobs.estimators.observer.kinds.Luenberger",
    "neural": "rtobs.estimators.observer.kinds.Neural",
    "adaptive": "rtobs.estimators.adaptive.kind.Adaptive",
    "identifier": "rtobs.estimators.identifier.kind.Identifying",
    "ekf": "rtobs.estimators.kalman.kinds.Ekf",
    "mhe": "rtobs.estimators.kalman.kinds.Mhe",
    "custom": "rtobs.estimators.custom.Custom",
}

Fits = Callable[["Estimator"], bool]
"""Whether an estimator keeps to the spec's budgets of latency, flash and RAM."""


@dataclass(frozen=True)
class Supports:
    """What a kind can do. What a spec can ask for also has a line in `supporting_kind`."""

    sensors: bool = True
    """A kind either needs sensors or takes none."""
    delayed_states: bool = False
    generated_controller: bool = False
    fixed_point: bool = False
    rotations: bool = False
    inputs_before: bool = False
    varying_dt: bool = False
    varying_delay: bool = False
    formula_sensors: bool = False
    """Sensors with `value` or `when`."""
    formula_noise: bool = False
    """Noise on inputs, and a `noise_std` that is a formula."""
    formula_start: bool = False
    memories: bool = False
    """`lowpass` and its kin in its equations. Every kind takes them in outputs."""
    exponential: bool = False
    """It can step the model with an exponential integrator, or in varying sub-steps."""
    covariance: bool = False
    """It weighs samples by the spec's noise levels and losses, and predicts its errors' size."""
    training_without_truth: bool = True
    comparison: bool = True
    """It estimates the states of an ordinary plant, so `compare` tries it unasked."""


class Estimator(Record):
    """The numbers of one designed estimator, as a design file stores them."""

    title: ClassVar[str]
    Settings: ClassVar[type[Record]] = Record
    """The kind's own keys of [estimator]."""
    supports: ClassVar[Supports] = Supports()

    kind: str

    @classmethod
    @abstractmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> "Designed[Estimator]":
        """Tune or train, and certify. Raise `CheckFailed` where a certificate cannot be had."""

    @abstractmethod
    def verify(self, model: Model) -> Claim | None:
        """Recheck the certificate with no solver, or raise `CheckFailed`. None if there is none."""

    @abstractmethod
    def steps(self, frame: Frame) -> Steps:
        """Declare the state in the frame's program, and say how to step it."""

    def program(self, model: Model) -> Program:
        frame = Frame(model.adjustable, self.title)
        return frame.assemble(self.steps(frame))

    def in_integers(self, program: Program, model: Model) -> Program:
        """For fixed32: its `program` over integers."""
        raise InputError(f'estimator.kind: {self.kind!r} cannot take precision = "fixed32".')


Kind = TypeVar("Kind", bound=Estimator, covariant=True)


@dataclass(frozen=True)
class Designed(Generic[Kind]):
    estimator: Kind
    baselines: dict[str, Estimator] = field(default_factory=dict)
    """Simpler estimators that reports show beside it, by title."""
    notes: list[str] = field(default_factory=list)


def kind_named(name: object) -> type[Estimator]:
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(f"estimator.kind: unknown kind {name!r}. {suggest(str(name), KINDS)}")
    module, _, attribute = KINDS[name].rpartition(".")
    kind: type[Estimator] = getattr(import_module(module), attribute)
    return kind


def precision_for(kind: str, model: Model) -> PrecisionName:
    """The model's own, unless it is fixed point and this kind has none."""
    is_unable = model.precision.is_fixed and not kind_named(kind).supports.fixed_point
    return "float32" if is_unable else model.spec.estimator.precision


def kinds_with(feature: str) -> list[str]:
    """The kinds whose `Supports` has this field set. It imports them all."""
    return [name for name in KINDS if getattr(kind_named(name).supports, feature)]


def quoted_kinds(feature: str) -> str:
    """The same for a message, as in `"ekf" or "mhe"`."""
    return " or ".join(f'"{name}"' for name in kinds_with(feature))


def beyond_plain_equations(model: Model) -> list[tuple[str, Any, str]]:
    """Each `Supports` field, whether the spec asks for it, and the task. No certificate has one."""
    formulas = model.formulas
    return [
        ("exponential", model.spec.is_exponential, "take this integrator"),
        ("exponential", model.spec.varying_substeps, "take varying_substeps"),
        ("rotations", model.state_space.rotations, "estimate a rotation"),
        ("varying_dt", model.spec.varying_dt, "take varying_dt"),
        ("varying_delay", formulas.delays, "take a delay that is an input"),
        ("inputs_before", model.inputs_act_before, 'take inputs_act = "before"'),
        (
            "formula_sensors",
            formulas.values or formulas.conditions,
            "take a sensor's value or when",
        ),
        ("formula_noise", model.noise.input_std.any(), "take noise on an input"),
        ("formula_noise", model.adjustable.noise.varies, "take a noise_std that is a formula"),
        ("formula_start", formulas.starts, "start from a formula"),
        ("memories", model.estimate_remembers, "take lowpass, lasting or first in its equations"),
    ]


def require_plain_equations(model: Model, message: str, *but: str) -> None:
    """`message` has a place for the task that is refused. `but` names features that are taken."""
    for feature, is_asked, task in beyond_plain_equations(model):
        if is_asked and feature not in but:
            raise InputError(message.format(task))


def supporting_kind(model: Model) -> type[Estimator]:
    """The spec's kind, unless the spec asks for something that it cannot do."""
    name, controller = model.spec.estimator.kind, model.spec.controller_kind
    kind = kind_named(name)
    is_gated = any(sensor.gate or sensor.gate_timeout for sensor in model.spec.sensors.values())
    if kind.supports.sensors != bool(model.spec.sensors):
        raise InputError(
            f"sensors: {name!r} takes none. Its measurements are [inputs] of its own equations."
            if model.spec.sensors
            else 'sensors: is missing; add it. Only kind = "custom" needs none.'
        )
    for feature, is_asked, task in (
        ("delayed_states", model.delayed, "estimate a model with delayed states"),
        ("covariance", is_gated, "gate a sensor's samples"),
        ("generated_controller", controller, "generate a controller.kind"),
        ("fixed_point", model.precision.is_fixed, 'take precision = "fixed32"'),
        *beyond_plain_equations(model),
    ):
        if is_asked and not getattr(kind.supports, feature):
            able = quoted_kinds(feature)
            raise InputError(f"estimator.kind: {name!r} cannot {task}. Use kind = {able}.")
    for what, is_asked in (
        ("delayed states", model.delayed),
        ("rotations", model.state_space.rotations),
        ("network controller", controller == "network"),
    ):
        if is_asked and model.precision.is_fixed:
            raise InputError(f'estimator.precision: fixed32 takes no {what}. Use "float32".')
    return kind


def unused_keys(model: Model) -> Iterator[str]:
    """A note on each key of the plant that this kind does not act on, though another kind would."""
    spec, name = model.spec, model.spec.estimator.kind
    is_filter, keys = kind_named(name).supports.covariance, own_keys(model)
    robust = [n for n, sensor in spec.sensors.items() if sensor.loss == "huber"]
    if robust and not is_filter:
        others = ', or "neural", which is trained against outliers' * (name != "neural")
        able = quoted_kinds("covariance") + others
        yield f"{name!r} does not use the `loss` of {robust[0]}. That is for kind = {able}."
    for n, sensor in spec.sensors.items():
        if n not in robust and sensor.huber_threshold != HUBER_THRESHOLD:
            yield f'The `huber_threshold` of {n} has no effect without loss = "huber".'
    if not is_filter and (bounded := [n for n, state in spec.states.items() if state.bounds]):
        able = quoted_kinds("covariance")
        yield f"{name!r} does not keep {bounded[0]} to its `bounds`. That is for kind = {able}."
    if is_filter and not keys.get("certify") and any(s.noise_bound for s in spec.sensors.values()):
        yield "A sensor's `noise_bound` has no effect without certify = true."


def checked_kind(model: Model) -> type[Estimator]:
    """As `supporting_kind`, with its own keys checked too, before any long work."""
    kind = supporting_kind(model)
    kind.Settings.parse(own_keys(model), "estimator")
    return kind


def _of_its_kind(data: Any) -> Any:
    return kind_named(data.get("kind")).model_validate(data) if isinstance(data, dict) else data


AnyEstimator = Annotated[SerializeAsAny[Estimator], BeforeValidator(_of_its_kind)]


def own_keys(model: Model) -> dict[str, Any]:
    """The keys of [estimator] beyond `kind` and `precision`, for the kind's `Settings`."""
    return dict(model.spec.estimator.model_extra or {})
