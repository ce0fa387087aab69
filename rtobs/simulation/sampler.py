"""From a true plant's clean readings to samples: delay, noise, wrapping and resolution."""

from collections.abc import Mapping, Sequence

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr, Exprs, Value, apply, as_exprs
from rtobs.codegen.program import Program
from rtobs.model.ages import sample_age
from rtobs.model.delays import History
from rtobs.model.memories import SINCE
from rtobs.model.model import Model, symbols
from rtobs.model.simulation_settings import TrueSensor


class Sampler:
    def __init__(self, program: Program, model: Model, sensors: Sequence[TrueSensor]) -> None:
        self.model, self.sensors = model, sensors
        longest = max(model.sensor_delay, default=0)
        signals = [*symbols(model.sensors)] * 2 + [SINCE]
        self._past = History(program, signals, longest, "readings") if longest else None

    def samples(
        self, clean: Exprs, noise_std: Exprs, noise: Exprs, values: Mapping[Expr, Value]
    ) -> Exprs:
        """Call once a step. `noise` is in standard deviations, and NaN where there is no sample."""
        model, count, samples = self.model, len(clean), []
        if past := self._past:
            past.push([*clean, *noise_std, values.get(SINCE, 1.0)])
        for j, true in enumerate(self.sensors):
            value, std = clean[j], noise_std[j]
            if past:
                age = sample_age(past.program, model, j, values, self._pace)
                value, std = past.whole_steps_ago(age)[[j, count + j]]
            if true.noise_std is None:  # The model's formula reads what arrives with the sample.
                std = noise_std[j]
            # Adding 0 times the noise would be folded away, and with it a missing sample's NaN.
            sample = ops.select(ops.is_nan(noise[j]), noise[j], value + std * noise[j])
            sample = model.sensor_space.nearest(j, sample, float(model.periods.sensor_centres[j]))
            if true.resolution:
                sample = apply("nearest", sample / true.resolution) * true.resolution
            samples.append(sample)
        return as_exprs(samples)

    def _pace(self, steps_ago: Expr) -> Expr:
        assert self._past
        pace: Expr = self._past.whole_steps_ago(steps_ago)[-1]
        return pace
