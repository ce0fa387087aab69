"""From clean readings to samples: delay, noise, wrapping and resolution."""

from collections.abc import Sequence

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs, apply, as_exprs
from rtobs.codegen.program import Program
from rtobs.model.delays import History
from rtobs.model.model import Model, symbols
from rtobs.model.simulation_settings import TrueSensor


class Sampler:
    def __init__(self, program: Program, model: Model, sensors: Sequence[TrueSensor]) -> None:
        self.model, self.sensors, longest = model, sensors, max(model.sensor_delay)
        signals = [*symbols(model.sensors)] * 2
        self._past = History(program, signals, longest, "readings") if longest else None

    def samples(self, clean: Exprs, noise_std: Exprs, noise: Exprs) -> Exprs:
        """Call once a step. `noise` is in standard deviations, and NaN where there is no sample."""
        model, count, samples = self.model, len(clean), []
        if self._past:
            self._past.push([*clean, *noise_std])
        for j, true in enumerate(self.sensors):
            value, std = clean[j], noise_std[j]
            if self._past:
                value, std = self._past.whole_steps_ago(model.sensor_delay[j])[j::count]
            # Adding 0 times the noise would be folded away, and with it a missing sample's NaN.
            sample = ops.select(ops.is_nan(noise[j]), noise[j], value + std * noise[j])
            sample = model.sensor_space.nearest(j, sample)
            if true.resolution:
                sample = apply("nearest", sample / true.resolution) * true.resolution
            samples.append(sample)
        return as_exprs(samples)
