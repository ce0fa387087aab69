"""The best estimates in hindsight: every row's draws on the whole log."""

import math

import numpy as np

from rtobs.codegen.arrays import Array
from rtobs.codegen.numba_printer import Buffer, Compiled
from rtobs.codegen.program import Program
from rtobs.designs.design import Design
from rtobs.designs.detailed_steps import add_detailed_steps
from rtobs.designs.runtime import Estimates, Initial, Runtime, require_covariance
from rtobs.estimators.kalman.hindsight import Hindsight
from rtobs.estimators.kalman.journal import BLANK, FIRST, KIND, Journal
from rtobs.estimators.kalman.kinds import Ekf, Filter
from rtobs.estimators.kalman.replaying import ekf_steps
from rtobs.estimators.kalman.underweighting import bent_sensors
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.frame.stepping import record_step
from rtobs.logs.log import Log
from rtobs.model.model import Model

PIECE_CELLS = 2**20


class Smoother(Runtime):
    """The design's EKF in float64, whose `run` then goes back over the log.

    Covariances are kept for one piece of the log at a time: on the way back, each piece is
    filtered again from a copy of the state at its start.
    """

    compiled: Compiled

    def __init__(self, design: Design, initial: Initial = None) -> None:
        require_covariance(design, "smooth")
        spec = design.spec.in_precision("float64")
        super().__init__(Design(spec=spec, estimator=design.estimator), initial)
        self._hindsight = Compiled(Hindsight(self.model).program)

    def run(self, log: Log, details: bool = False) -> Estimates:
        """The flags and the innovations are those of the way forwards."""
        if not len(log):
            return super().run(log, details)
        model, start = self.model, self.state.copy()
        length = max(PIECE_CELLS // self._journal.layout.size, math.isqrt(len(log)))
        signals, copies, whole = [], [], dict[str, Buffer]()
        for rows in (slice(k, k + length) for k in range(0, len(log), length)):
            signals.append((log[rows].timed(model), log.y[rows]))
            copies.append(self.state.copy())
            for key, part in vars(super().run(log[rows], details)).items():
                if part is not None and key not in whole:
                    whole[key] = np.empty((len(log), *part.shape[1:]), part.dtype)
                if part is not None:
                    whole[key][rows] = part
        result = Estimates(**whole)
        # A step's entry is complete once its latest sample could have come.
        lag = max(model.sensor_delay) + model.inputs_act_before
        u, y = (np.full((lag, signal.shape[1]), np.nan) for signal in signals[0])
        signals.append((u, y))
        kinds = self._go_back(result, signals, [*copies, self.state.copy()])
        self._mend(result, kinds)
        if result.outputs is not None:
            buffers = [np.ascontiguousarray(a, float) for a in (log.timed(model), log.y)]
            self.compiled.sweep(
                "outputs_along", start, len(log), [*buffers, result.x, result.outputs]
            )
        return result

    def _go_back(
        self, result: Estimates, signals: list[tuple[Buffer, Buffer]], states: list[Buffer]
    ) -> Buffer:
        """Improve `x` and `std` in place, and return the kind of each row's entry."""
        back, end = self._hindsight, len(result.x)
        hindsight, kinds = back.new_state(), np.zeros(end, np.int8)
        name, wanted = "back", [result.x]
        if result.std is not None:
            name, wanted = "back_with_std", [result.x, result.std]
        for (u, y), state in zip(signals[::-1], states[::-1], strict=True):
            status, (entries,) = self.compiled.run("journal", state, len(u), u, y)
            entries[status & int(Status.RESET) != 0, KIND] = BLANK
            rows = slice(max(end - len(u), 0), end)
            entries, end = entries[len(u) - (end - rows.start) :], rows.start
            buffers = [entries, *(array[rows] for array in wanted)]
            back.sweep(name, hindsight, len(entries), buffers, backwards=True)
            kinds[rows] = entries[:, KIND]
        return kinds

    def _mend(self, result: Estimates, kinds: Buffer) -> None:
        """Keep to the bounds, and let a formula's late start stand for the rows before it."""
        model, x = self.model, result.x
        for i, state in enumerate(model.spec.states.values()):
            if state.bounds and self._is_truncated:
                np.clip(x[:, i], *state.bounds, out=x[:, i])
        resets = np.flatnonzero(result.status & int(Status.RESET))
        starts = np.flatnonzero(kinds[: resets[0] if len(resets) else None] == FIRST)
        for i in model.formulas.starts if len(starts) else ():
            x[: starts[-1], i] = x[starts[-1], i]

    def _build(self, design: Design) -> Compiled:
        model, given = self.model, design.estimator
        assert isinstance(given, Filter)
        self._is_truncated = given.truncate if isinstance(given, Ekf) else True
        frame = Frame(model.adjustable, "Smoother")
        bent = given.underweighted if isinstance(given, Ekf) else bent_sensors(model)
        stages = Ekf(weights=given.weights, robust=given.robust, underweighted=bent).stages(frame)
        steps = ekf_steps(stages, truncated=self._is_truncated, track=Journal)
        assert isinstance(steps.complete, Journal)
        program, self._journal = frame.assemble(steps), steps.complete
        add_detailed_steps(program, model)
        _add_sweeps(program, model, self._journal)
        return Compiled(program)


def _add_sweeps(program: Program, model: Model, journal: Journal) -> None:
    signals = {"u": len(model.inputs) + model.spec.varying_dt, "y": len(model.sensors)}
    size = len(model.states)

    def write_down(u: Array, y: Array, entry: Array) -> None:
        record_step(program, model, u, y, program.local("filtered", size), lambda: None)
        journal.hand_over(entry)

    def outputs_along(u: Array, y: Array, x: Array, out: Array) -> None:
        def look() -> None:
            program.call(program.functions["outputs"], u.part(0, len(model.inputs)), x, out)

        # Outputs may use the filter's memories.
        record_step(program, model, u, y, program.local("filtered", size), look)

    program.function("journal", write_down, signals, {"entry": journal.layout.size})
    if model.outputs:
        outputs = {"out": len(model.outputs)}
        program.function("outputs_along", outputs_along, signals | {"x": size}, outputs)
