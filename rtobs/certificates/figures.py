"""What a checked certificate assumes and concludes, in figures. `wording` puts them into words."""

from dataclasses import dataclass
from typing import Protocol

from rtobs.base.floats import Floats
from rtobs.certificates.assumptions import Assumptions


@dataclass(frozen=True)
class Decay:
    """The error ends within `settled`, and the rest dies out at `rate` per second."""

    rate: float
    settled: Floats


@dataclass(frozen=True)
class Transient(Decay):
    """From within `start`, the size is at most settled + exp(-rate t) transient."""

    start: Floats
    transient: Floats


@dataclass(frozen=True)
class Regional(Transient):
    """The size never exceeds `transient` either. After `wait` s the error is within `errors`."""

    wait: float
    errors: Floats


@dataclass(frozen=True)
class OtherSteps:
    """Whether the continuous-time LMI holds, and the longest step that has a proof."""

    continuous: bool
    longest: float | None


@dataclass(frozen=True)
class Learning:
    """Bounds on the unknown term in each state's equation, the weights, and the delays in s."""

    unknown: Floats
    weight: float
    delay: float


@dataclass(frozen=True)
class Figures:
    assumed: Assumptions
    disturbance: Floats
    start: Floats | None
    """The largest initial error, where the certificate needs one."""
    covers_rounding: bool
    without_range: list[str]
    first_error: Floats
    """From which the transient is stated."""
    peak: Floats
    typical: Floats | None
    with_rounding: Floats | None
    """The settled bounds over the whole of the ranges, where the others leave rounding out."""


@dataclass(frozen=True)
class ObserverFigures(Figures):
    error: Transient
    missed_in_a_row: int
    penalty: int
    with_misses: Floats
    peak_with_misses: Floats
    holds_terms: bool
    """Whether nothing bounds the gap between the differential equation and the observer's step."""
    produced: Floats | None
    likely: Floats | None
    largest: float
    """Of any value that the code does not take for a fault."""
    rounds_sensors: bool
    """Whether the stored coefficients of the sensors' equations differ from the model's."""
    region: Floats | None
    """Holds every error, where the sectors are local."""
    other_steps: OtherSteps | None = None
    controlled: Transient | None = None
    learning: Learning | None = None


@dataclass(frozen=True)
class SupervisorFigures(Figures):
    error: Decay
    with_misses: Decay | None
    costs: list[int]
    debt_limit: int
    cycle: int
    has_jumps: bool


@dataclass(frozen=True)
class IdentifierFigures:
    output_weight: float
    hidden_weight: float
    errors: list[tuple[str, float, str]]
    """Each value's name, its bound at the sample just learned, and its unit."""
    gain: float
    precision: str


class Gain(Protocol):
    """A bound of `value` times the references' L2 norm, plus `floor` times the root of the time."""

    @property
    def value(self) -> float: ...

    @property
    def floor(self) -> float: ...


@dataclass(frozen=True)
class Deviation:
    """Of one output from the reference model's."""

    envelope: float
    unit: str
    gamma: Gain
    sigma: Gain


@dataclass(frozen=True)
class Held:
    """The firmware of a controller, and a bound on the rounding of its commands."""

    precision: str
    dt: float
    rounding: float


@dataclass(frozen=True)
class KeepCloseFigures:
    held: Held | None
    """None where the proof is for continuous time."""
    trimmed: float | None
    """A bound on the offset at rest that a proof in continuous time takes off."""
    ranges: dict[str, list[float]]
    """Of the references and the schedules."""
    uncertainties: dict[str, str]
    starts: dict[str, list[float]]
    outputs: dict[str, Deviation]
    reach: dict[str, float]
