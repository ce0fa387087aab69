"""The `ekf` and `mhe` kinds: what a design file stores of them, and how they are designed."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rtobs.base.errors import CheckFailed, InputError
from rtobs.certificates.claim import Claim
from rtobs.estimators.estimator import (
    Designed,
    Estimator,
    Fits,
    Supports,
    own_keys,
    require_plain_equations,
)
from rtobs.estimators.kalman.envelope import Envelope, require_envelope
from rtobs.estimators.kalman.lag_trial import LARGEST_LOSS, best_lagging
from rtobs.estimators.kalman.lagging import LaggingEkfSteps
from rtobs.estimators.kalman.mhe import MheSteps
from rtobs.estimators.kalman.replaying import ekf_steps
from rtobs.estimators.kalman.rounds import TrackInRounds
from rtobs.estimators.kalman.settings import (
    LONGEST_HORIZON,
    Discount,
    EkfSettings,
    FilterSettings,
    Horizon,
    Iterations,
    MheSettings,
)
from rtobs.estimators.kalman.short_cuts import NO_SHORT_CUTS, Lagging, ShortCuts
from rtobs.estimators.kalman.stages import Stages
from rtobs.estimators.kalman.trial import (
    may_move_in_rounds,
    safe_short_cuts,
    suits_rounds,
    turns_slowly,
)
from rtobs.estimators.kalman.underweighting import bent_sensors
from rtobs.estimators.kalman.uneven import stages_for
from rtobs.estimators.kalman.weights import LearnedWeights
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.frame.frame import Frame, Steps
from rtobs.logs.log import Log
from rtobs.model.model import Model

ITERATIONS_WITH_CONSTRAINTS = 5
_CERTIFIED = "estimator.certify: a certified filter cannot {}. Remove the key."


class Filter(Estimator):
    """Noise levels are the spec's, so a design stores only what it adds to them."""

    supports = Supports(
        rotations=True,
        inputs_before=True,
        varying_delay=True,
        formula_sensors=True,
        formula_noise=True,
        formula_start=True,
        memories=True,
        exponential=True,
        covariance=True,
    )

    weights: LearnedWeights | None = None
    supervisor: Supervisor | None = None
    short_cuts: ShortCuts = NO_SHORT_CUTS
    robust: bool = True
    """False in a baseline that ignores the sensors' `loss`."""

    @abstractmethod
    def steps_of(self, stages: Stages) -> Steps:
        """The estimator with no supervisor, from stages that may be trainable."""

    def stages(self, frame: Frame) -> Stages:
        weighting = self.weights.weighting(frame.model, frame.program) if self.weights else None
        stages = stages_for(frame.model)
        return stages(frame, None, weighting, self.robust, isinstance(self, Mhe), self.short_cuts)

    def steps(self, frame: Frame) -> Steps:
        steps = self.steps_of(self.stages(frame))
        return self.supervisor.wrap(frame, steps) if self.supervisor else steps

    def verify(self, model: Model) -> Claim | None:
        if self.supervisor:
            require_plain_equations(model, _CERTIFIED)
            return self.supervisor.verify(model)
        if own_keys(model).get("certify"):
            raise CheckFailed("The spec says certify = true, but the design holds no certificate.")
        return None

    def taking(self, short_cuts: ShortCuts, fits: Fits) -> Self:
        """Unless they alone break the budget, as their flash can."""
        quicker = self.changed(short_cuts=short_cuts)
        return quicker if fits(quicker) or not fits(self) else self

    def completed(
        self, model: Model, logs: Sequence[Log], settings: FilterSettings, notes: list[str]
    ) -> Self:
        """With the certificate and the learned weights that the settings ask for."""
        for name, delay in zip(model.spec.sensors, model.sensor_delay, strict=True):
            if delay > LONGEST_HORIZON:
                raise InputError(
                    f"sensors.{name}.delay: it is {delay} steps, and the limit for {self.kind} is"
                    f" {LONGEST_HORIZON}. Lengthen dt."
                )
        if settings.certify:
            require_plain_equations(model, _CERTIFIED)
        supervisor, weights = Supervisor.design(model) if settings.certify else None, None
        if settings.weights != "fixed":
            from rtobs.estimators.kalman.training import learn_weights  # SciPy imports slowly.

            weights, note = learn_weights(model, logs, settings, self.steps_of)
            notes.append(note)
        return self.changed(supervisor=supervisor, weights=weights)


class Ekf(Filter):
    title = "Extended Kalman filter"
    Settings = EkfSettings
    supports = replace(Filter.supports, varying_dt=True)

    kind: str = "ekf"
    truncate: bool = False
    envelope: bool = False
    underweighted: list[int] = []

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        settings = EkfSettings.parse(own_keys(model), "estimator")
        notes: list[str] = []
        if settings.envelope:
            require_envelope(model.adjustable)
        ekf = cls(envelope=settings.envelope, truncate=settings.truncate).completed(
            model, logs, settings, notes
        )
        if settings.underweight and (bent := bent_sensors(model)):
            ekf = ekf.changed(underweighted=bent)
            names = ", ".join([*model.spec.sensors][j] for j in bent)
            notes.append(
                f"The slope of {names} changes across the first estimate's error, so such a sample"
                " counts for less while the filter is unsure. underweight = false turns that off."
            )
        lagging, why_replay = _late_samples(model, settings)
        if settings.late_samples == "behind":
            ekf = ekf.changed(short_cuts=ShortCuts(lagging=lagging))
        if ekf.weights is None:  # The trial knows only the spec's noise levels.
            # Whoever asks for double precision wants its digits.
            may_prune = settings.jacobian == "auto" and model.precision.bits == 32
            may_prune &= not model.spec.varying_dt
            found = safe_short_cuts(model, settings.covariance == "auto", may_prune)
            if may_prune and turns_slowly(model):
                found = found.changed(turns="rational")
            if may_prune and found.is_plain and suits_rounds(model):
                found = found.changed(time_update="each round")
            ekf = ekf.taking(found.changed(lagging=lagging), fits)
        if (lag := max(model.sensor_delay, default=0)) and settings.late_samples == "auto":
            notes.append(
                f"The filter runs {lag * model.dt:g} s behind and carries its estimate to the"
                " present, so a late sample adds little to the worst step."
                ' late_samples = "replay" is exact, and slower.'
                if ekf.short_cuts.lagging
                else f"A late sample replays up to {lag} step{'s' * (lag > 1)}, which lengthens the"
                f" worst step. {why_replay}"
            )
        if _uses(model, "bounds") and not settings.truncate:
            notes.append("This EKF ignores `bounds`. Remove truncate = false to keep to them.")
        if _uses(model, "noise_bound") and not settings.certify:
            notes.append('An EKF ignores the states\' `noise_bound`. Use kind = "mhe".')
        plain = {} if ekf.description(model) == "EKF" else {"EKF": cls(robust=False)}
        return Designed(ekf, {**plain}, notes)

    def stages(self, frame: Frame) -> Stages:
        stages = super().stages(frame)
        stages.underweighted = self.underweighted
        return stages

    def steps_of(self, stages: Stages) -> Steps:
        if self.short_cuts.lagging:
            return LaggingEkfSteps(stages, self.short_cuts.lagging)
        if self.short_cuts.time_update == "each step":
            return ekf_steps(stages, truncated=self.truncate)
        if not (stages.is_plain and may_move_in_rounds(stages.model)) or self.weights:
            raise InputError("estimator.short_cuts: they do not fit the spec. Design again.")
        return ekf_steps(stages, truncated=self.truncate, track=TrackInRounds)

    def steps(self, frame: Frame) -> Steps:
        steps = super().steps(frame)
        return Envelope(frame, steps) if self.envelope else steps

    def description(self, model: Model) -> str:
        huber = any(sensor.loss == "huber" for sensor in model.spec.sensors.values())
        parts = {
            "Huber's loss": huber and self.robust,
            "truncation": self.truncate and _uses(model, "bounds"),
            "the same network": self.weights is not None,
        }
        listed = " and ".join(name for name, present in parts.items() if present)
        return f"EKF with {listed}" if listed else "EKF"


class Mhe(Filter):
    title = "Moving-horizon estimator"
    Settings = MheSettings

    kind: str = "mhe"
    horizon: Horizon
    iterations: Iterations
    discount: Discount | None = None

    @classmethod
    def design(cls, model: Model, logs: Sequence[Log], fits: Fits) -> Designed[Estimator]:
        settings, notes = MheSettings.parse(own_keys(model), "estimator"), list[str]()
        constrained = _uses(model, "bounds") or _uses(model, "noise_bound")
        mhe = cls(
            horizon=max(settings.horizon, min(max(model.sensor_delay), LONGEST_HORIZON)),
            iterations=settings.iterations or (ITERATIONS_WITH_CONSTRAINTS if constrained else 1),
            discount=settings.discount,
        ).completed(model, logs, settings, notes)
        if mhe._may_take_short_cuts(model):
            # Whoever asks for more iterations or for double precision wants the very optimum.
            is_rough = mhe.iterations == 1 and model.precision.bits == 32
            may_prune = is_rough and settings.jacobian == "auto"
            mhe = mhe.taking(safe_short_cuts(model, settings.covariance == "auto", may_prune), fits)
        if mhe.horizon > settings.horizon:
            notes.append(f"The horizon is raised to {mhe.horizon} steps, the longest delay.")
        cheap = Ekf(truncate=True, weights=mhe.weights)
        baselines = {"EKF": Ekf(robust=False), cheap.description(model): cheap}
        return Designed(mhe, {**baselines}, notes)

    def steps_of(self, stages: Stages) -> Steps:
        if self.horizon < max(stages.model.sensor_delay):
            raise InputError("estimator.horizon: is shorter than a sensor's delay. Design again.")
        if stages.is_plain and not self._may_take_short_cuts(stages.model):
            raise InputError("estimator.short_cuts: they do not fit the spec. Design again.")
        return MheSteps(stages, self.horizon, self.iterations, self.discount)

    def _may_take_short_cuts(self, model: Model) -> bool:
        """The trial knows nothing of bounds, a discount or learned weights."""
        is_bounded = _uses(model, "bounds") or _uses(model, "noise_bound")
        return not (is_bounded or self.discount or self.weights or model.dynamics.substeps > 1)


def _late_samples(model: Model, settings: EkfSettings) -> tuple[Lagging | None, str]:
    """How to run behind if the filter should, and what to say if it replays after all."""
    if settings.late_samples == "replay" or not any(model.sensor_delay):
        return None, ""
    obstacles = {
        # A bound or a certificate must hold for the very estimate that is output.
        "with certify = true": settings.certify,
        "with `bounds`": settings.truncate and _uses(model, "bounds"),
        "with learned weights": settings.weights != "fixed",
        "with varying_dt": model.spec.varying_dt,
    }
    obstacle = next((name for name, is_met in obstacles.items() if is_met), None)
    lagging, loss = (None, 0.0) if obstacle else best_lagging(model)
    if lagging is None:
        why = f"The filter cannot run behind {obstacle or 'on this model'}."
        if settings.late_samples == "behind":
            raise InputError(f"estimator.late_samples: {why} Remove the key.")
        return None, why
    is_harmless = loss <= LARGEST_LOSS and model.precision.bits == 32
    price = f"raise an error by up to {loss:.0%}" if loss < 1 else "more than double an error"
    offer = f'late_samples = "behind" avoids that, but may {price}.'
    return lagging if is_harmless or settings.late_samples == "behind" else None, offer


def _uses(model: Model, key: str) -> bool:
    return any(getattr(state, key) is not None for state in model.spec.states.values())
