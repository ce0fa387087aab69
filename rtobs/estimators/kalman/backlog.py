"""Samples that wait their turn, so that a burst of them does not make one step costly.

A sample is linearised once, where it was taken. It is then used as if the estimate's error had
stayed the same since, apart from corrections; `lag_trial.py` checks that it nearly does.
"""

from rtobs.codegen import ops
from rtobs.codegen.expr import INT, Expr, Exprs, as_exprs
from rtobs.estimators.kalman.gaussian import Gaussian
from rtobs.estimators.kalman.sampling import Sample
from rtobs.estimators.kalman.stages import Stages
from rtobs.frame.turns import cases


class Backlog:
    """First come, first served. A sensor's second sample is averaged with one that still waits."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.program = stages, stages.program
        state, self.count = stages.program.state, len(stages.model.measures)
        self.queue = state("backlog", self.count, kind=INT, doc="The sensors that wait, in a ring.")
        self.first = state("backlog_first", kind=INT, doc="The place of the next one.")
        self.length = state("backlog_length", kind=INT, doc="How many wait.")
        self.innovations = state("backlog_innovations", self.count, doc="Of those that wait.")
        doc = "The factor on each one's noise; 0 unless it waits."
        self.factors = state("backlog_factors", self.count, doc=doc)
        self.slopes = stages.sensing.slopes
        varying = [slope for slope in enumerate(self.slopes.flat) if not slope[1].is_constant]
        self._places = {divmod(i, self.slopes.shape[1]): k for k, (i, _) in enumerate(varying)}
        self._kept = state("backlog_slopes", len(varying), doc="Those that are not constant.")

    def reset(self) -> None:
        for field in (self.queue, self.first, self.length):
            field.write(0)
        for field in (self.innovations, self.factors, self._kept):
            field.write(0.0)

    def add(self, sample: Sample, belief: Gaussian) -> None:
        program, j = self.program, sample.sensor
        places = {i: k for (sensor, i), k in self._places.items() if sensor == j}
        cells = [self.innovations.at(j), *map(self._kept.at, places.values())]
        values = [sample.innovation(belief), *sample.row[[*places]]]
        old, new = self.factors[j], abs(as_exprs([sample.factor])[0])
        program.note("Put the sample in the queue, merged with one of its sensor that still waits.")
        with program.when(old > 0):
            share = old * old / (old * old + new * new)
            for cell, value in zip(cells, values, strict=True):
                cell.set(cell.get() + share * (value - cell.get()))
            self.factors[j] = new * ops.sqrt(share)
        with program.otherwise():
            for cell, value in zip(cells, values, strict=True):
                cell.set(value)
            self.factors[j] = new
            self.queue[self._wrapped(self.first.get() + self.length.get())] = j
            self.length.set(self.length.get() + 1)

    def serve(self, belief: Gaussian, most: int, added: Expr) -> None:
        """Use up to so many samples, or one fewer on a step that has `added` a crowd of them."""
        program, space = self.program, self.stages.model.sensor_space
        before = belief.shift.read()
        residuals = [self.innovations[j] + ops.dot(self._row(j), before) for j in range(self.count)]
        self.innovations.write(residuals)

        turns = ops.select(added > max(2 * most, self.count // 2), max(most - 1, 1), most)
        program.note("Use the samples that have waited longest.")
        with program.loop(most) as k, program.when((k < turns) & (self.length.get() > 0)):
            sensor = self.queue[self.first.get()]
            self.first.set(self._wrapped(self.first.get() + 1))
            self.length.set(self.length.get() - 1)
            for j in cases(program, sensor, self.count):
                sample = Sample(j, self.innovations[j], self._row(j), space, self.factors[j])
                self.stages.use_new(belief, sample)
                self.factors[j] = 0.0
        after = belief.shift.read()
        left = [self.innovations[j] - ops.dot(self._row(j), after) for j in range(self.count)]
        self.innovations.write(left)

    def _row(self, j: int) -> Exprs:
        places, slopes = self._places, enumerate(self.slopes[j])
        return as_exprs([self._kept[places[j, i]] if (j, i) in places else s for i, s in slopes])

    def _wrapped(self, place: Expr) -> Expr:
        return ops.select(place < self.count, place, place - self.count)
