"""The best estimate of a log's states in hindsight: Rauch, Tung and Striebel's smoother."""

from dataclasses import replace

import numpy as np

from rtobs.base.floats import Floats
from rtobs.codegen.arrays import Array
from rtobs.codegen.numba_printer import Compiled
from rtobs.estimators.kalman.ekf import ekf_steps
from rtobs.estimators.kalman.stages import Stages
from rtobs.frame.formula_start import default_start
from rtobs.frame.frame import Frame
from rtobs.logs.log import Log
from rtobs.model.model import Model

_JITTER = 1e-12


class Smoother:
    def __init__(self, model: Model) -> None:
        # In hindsight a late sample can simply be moved to the step at which it was taken.
        spec, self.delays = model.spec, model.sensor_delay
        prompt = {name: sensor.changed(delay=0.0) for name, sensor in spec.sensors.items()}
        wide = spec.estimator.changed(precision="float64")
        self.model = model = Model(spec.changed(sensors=prompt, estimator=wide))
        frame = Frame(model, "Smoother")
        stages = Stages(frame)
        steps = ekf_steps(stages)
        program = frame.assemble(steps)
        size, n = model.state_space.size, model.state_space.error_size

        def step(
            u: Array, y: Array, acting: Array, x: Array, ahead: Array, spread: Array, slope: Array
        ) -> None:
            program.call(program.functions["correct"], u, y, x)
            corrected = steps.track.belief.covariance()
            spread.part(0, n * n).write(corrected.ravel())
            program.call(program.functions["predict"], acting)
            spread.part(n * n, n * n).write(steps.track.belief.covariance().ravel())
            ahead.write(steps.track.store.read())
            columns = program.local("columns", n, n, initial=np.eye(n))
            stages.motion.push(stages.structure, x.read(), stages.driven(frame.held()), columns, n)
            slope.write(columns.read().ravel())

        inputs = {"u": len(model.inputs), "y": len(model.sensors), "acting": len(model.inputs)}
        outputs = {"x": size, "ahead": size, "spread": 2 * n * n, "slope": n * n}
        program.function("record", step, inputs, outputs)
        self._compiled = Compiled(program)

    def states(self, log: Log, initial: Floats | None = None) -> Floats:
        model, compiled, space = self.model, self._compiled, self.model.state_space
        n = space.error_size
        state, log = compiled.new_state(), self._undelayed(log)
        compiled.call("init", state, default_start(model) if initial is None else initial)
        acting = np.roll(log.u, -1, axis=0) if model.inputs_act_before else log.u
        x, ahead, spreads, slope = compiled.run("record", state, len(log), log.u, log.y, acting)[1]
        blocks = *np.hsplit(spreads, 2), slope
        spread, predicted, slope = (block[:-1].reshape(-1, n, n) for block in blocks)
        with np.errstate(all="ignore"):
            carried = slope @ spread
            scale = np.sqrt(np.einsum("kii->ki", predicted) + 1e-300)[:, :, None]
            unit = np.nan_to_num(predicted / scale / scale.mT) + _JITTER * np.eye(n)
            gains = np.nan_to_num(np.linalg.solve(unit, carried / scale) / scale).mT
        corrections, shifts = space.difference(x[1:], ahead[:-1]), np.zeros((len(x), n))
        for k in reversed(range(len(gains))):
            shifts[k] = gains[k] @ (shifts[k + 1] + corrections[k])
        return space.retract(x, np.nan_to_num(shifts))

    def _undelayed(self, log: Log) -> Log:
        y = np.full(log.y.shape, np.nan)
        for j, delay in enumerate(self.delays[: len(self.model.sensors)]):
            y[: max(len(y) - delay, 0), j] = log.y[delay:, j]
        return replace(log, y=y)
