"""An observer in fixed point: its scales, and what its integers add to the certificate's bounds.

The estimate may stray outside the truth's range by as much as the largest certified error, so each
entry has an `extent` that holds both. Nothing then saturates while the certificate applies, and
the errors that the pass finds as it chooses the scales bound those of the generated code.
"""

from dataclasses import replace

import numpy as np

from rtobs.base.errors import InputError
from rtobs.base.floats import Floats
from rtobs.codegen.fixed.lowering import Quantised
from rtobs.codegen.fixed.scales import Scale, power_above
from rtobs.codegen.graph import ordered
from rtobs.codegen.program import Program
from rtobs.estimators.observer.certificate import Certificate
from rtobs.estimators.observer.error_system import NoiseBudget
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.plant import ObservedPlant
from rtobs.estimators.observer.rounding_budget import Peaks
from rtobs.estimators.observer.steps import ObserverSteps, alarm_ceiling
from rtobs.frame.frame import Frame
from rtobs.frame.scales import in_fixed_point, require_ranges
from rtobs.model.model import Model
from rtobs.networks.activations import ACTIVATIONS
from rtobs.networks.network import Network
from rtobs.proofs.rounding import SLACK

_GRAINS_IN_NOISE = 16
_LONG_MEMORY = 30  # Steps. A slower observer would gather the bias of bits that are cut off.
_LIMIT = 2**29  # The rest is room for a correction.


def require_coverable(plant: ObservedPlant) -> None:
    """The pass counts the error of anything that wraps only up to whole turns."""
    require_ranges(plant.model, plant.assumed.space.wraps.tolist())
    if confined := plant.assumed.confined:
        raise InputError(
            f"states.{confined[0]}: a whole turn changes the equations, so in fixed32 this state"
            " cannot wrap. Remove angle = true from the state, and keep it on its sensor."
        )
    for table, part in (("states", plant.change), ("sensors", plant.sensing)):
        if any(node.op in ("floor", "nearest") for node in ordered(part.exact.terms)):
            raise InputError(
                f"{table}: fixed32 has no certificate for floor, wrap or % within an equation."
                ' Pass the result in as an input, or set precision = "float32".'
            )


def extents_within(plant: ObservedPlant, peaks: Peaks) -> Floats:
    """The largest size of each entry of the estimate, filter states included."""
    model, wraps = plant.model, plant.assumed.space.wraps
    truth = np.zeros(len(peaks.corrected))
    truth[: len(wraps)] = np.where(wraps, 0.0, [plant.box[x].magnitude for x in model.x])
    return SLACK * (truth + np.maximum(peaks.corrected, peaks.predicted))


class FixedGuarantee(Guarantee):
    @property
    def rounding_is_covered(self) -> bool:
        extents = self.certificate.extents
        if self.certificate.rounding is None or extents is None or extents.shape != (self.size,):
            return False
        fits = bool((extents_within(self.plant, self.peaks) <= extents).all())
        return fits and super().rounding_is_covered

    def rounding_within(self, peaks: Peaks) -> NoiseBudget:
        """The usual terms remain: of the discretisation, and of constants that are doubles."""
        usual = super().rounding_within(peaks)
        more = quantisation_budget(self.plant, self.network, self.certificate)
        return usual.changed(**{key: bound + getattr(more, key) for key, bound in usual})


def guarantee_type(model: Model) -> type[Guarantee]:
    return FixedGuarantee if model.precision.is_fixed else Guarantee


def quantised(
    program: Program, plant: ObservedPlant, network: Network, certificate: Certificate
) -> Quantised:
    assert certificate.extents is not None and certificate.alarm
    require_coverable(plant)
    model, alarm, extents = plant.model, certificate.alarm, certificate.extents.tolist()
    grains, n = (_noise_in_a_step(plant, network) / _GRAINS_IN_NOISE).tolist(), len(model.x)
    scales = [
        Scale(power_above(extent * (1 + 2.0**-20)) / _LIMIT, grain, -_LIMIT, _LIMIT - 1)
        for extent, grain in zip(extents, grains, strict=True)
    ]
    for i in np.flatnonzero(plant.assumed.space.wraps).tolist():
        period, centre = float(plant.assumed.space.periods[i]), model.state_space.centres[i]
        scales[i] = Scale.turning(period, grains[i], centre)
    is_slow = 1 - alarm.decay < 1 / _LONG_MEMORY
    scales = [replace(scale, rounds=is_slow) for scale in scales]
    grain = alarm.floor * (1 - alarm.decay) / 64
    limit = Scale.between(alarm.floor / 2, 1.01 * alarm_ceiling(certificate), grain, bits=29)
    return in_fixed_point(program, model, scales[:n], filter=scales[n:], limit=[limit])


def quantisation_budget(
    plant: ObservedPlant, network: Network, certificate: Certificate
) -> NoiseBudget:
    """The innovations' error counts twice: in the correction, and as noise for their own bounds."""
    frame, n = Frame(plant.model, ""), len(plant.model.x)
    program = frame.assemble(ObserverSteps(frame, plant, network, certificate))
    errors = quantised(program, plant, network, certificate).errors

    def stored(function: str, name: str, size: int) -> Floats:
        return SLACK * errors.get((function, f"s->{name}"), np.zeros(size))

    return NoiseBudget.model_construct(
        process=stored("predict", "x", n),
        sensor=stored("correct", "innovation", len(plant.model.sensors)),
        output=np.r_[
            stored("correct", "x", n), stored("correct", "filter", len(network.output) - n)
        ],
    )


def _noise_in_a_step(plant: ObservedPlant, network: Network) -> Floats:
    """What one step adds to each error. No error is much below that."""
    noise, inputs = plant.model.noise, network.input_size
    signals = first = np.eye(inputs, len(noise.sensor_std)) * noise.sensor_std
    for layer in network.layers:
        slope = ACTIVATIONS[layer.activation].slope_at_zero
        signals = slope * layer.weights[:, : len(signals)] @ signals
    last = np.vstack([first, signals]) if network.layers else first
    variances = ((network.output[:, : len(last)] @ last) ** 2).sum(axis=1)
    process = np.diag(noise.process_covariance())
    variances[: len(process)] += process
    return np.asarray(np.sqrt(variances))
