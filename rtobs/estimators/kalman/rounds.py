"""A filter that moves its covariance on once in each round of turns, when no sensor has one.

The other steps only add their Jacobian's terms and their noise to sums. `trial.py` checks that the
covariance changes little within a round.
"""

import numpy as np

from rtobs.codegen.expr import Expr, Exprs, as_exprs, constant
from rtobs.codegen.graph import substitute
from rtobs.codegen.matrices import product
from rtobs.estimators.kalman.ekf import Track
from rtobs.estimators.kalman.plain import PlainGaussian
from rtobs.estimators.kalman.sampling import NO_SCALES
from rtobs.estimators.kalman.sparse_jacobian import less_identity
from rtobs.estimators.kalman.stages import Stages


class TrackInRounds(Track):
    def __init__(self, stages: Stages, name: str, doc: str) -> None:
        super().__init__(stages, name, doc)
        terms = _terms(stages)
        self._form = [*map(_scaled, terms.flat)]
        self._places = {
            rest: place for place, (_, rest) in enumerate(self._form) if not rest.is_constant
        }
        doc = "Of the Jacobian and the noise, since the covariance last moved on."
        self._sums = stages.program.state("round_sums", len(self._places), doc=doc)
        names = stages.structure.names
        every = [f"sum_{'AQ'[m]}_{names[i]}_{names[j]}" for m, i, j in np.ndindex(terms.shape)]
        self._sums.named((every[place] for place in self._places.values()), "")

    def reset(self, x0: Exprs) -> None:
        super().reset(x0)
        self._sums.write(0.0)

    def move(self, point: Exprs, driven: Exprs, scales: Exprs) -> Exprs:
        program, turns = self.stages.program, self.stages.frame.turns
        program.note("Add this step's Jacobian and noise to the sums of the round.")
        motion, process = self.stages.motion, self.stages.process
        program.names.stand_for([*point, *driven], [*motion.model.x, *motion.terms])
        values = motion.bind(point, driven) | process.bind(point, driven[len(motion.terms) :])
        added = substitute(as_exprs([*self._places]), values)
        self._sums.write(self._sums.read() + added)
        program.forget(self._sums)
        program.note("On the round's spare step, predict the covariance over the whole round.")
        with program.when(turns.is_spare()):
            sums = dict(zip(self._places, self._sums.read(), strict=True))
            whole = [factor * sums.get(rest, turns.round) for factor, rest in self._form]
            change, noise = as_exprs(whole).reshape(2, len(motion.jumps), -1)
            assert isinstance(self.belief, PlainGaussian)
            self.belief.transform([change + np.eye(len(change))], noise)
            program.note("Begin the next round.")
            self._sums.write(0.0)
        return motion.linearised(point, driven)[0]


def _terms(stages: Stages) -> Exprs:
    """A step's Jacobian less the identity, and the covariance of its noise."""
    jacobian, *later = stages.motion.factors
    for factor in later:
        jacobian = product(factor, jacobian)
    driven = np.concatenate([stages.motion.symbols, stages.process.symbols])
    noise = stages.noise(NO_SCALES, (stages.model.x, driven)).covariance()
    return as_exprs([less_identity(jacobian), np.where(np.tri(len(noise)), noise.T, noise)])


def _scaled(entry: Expr) -> tuple[float, Expr]:
    """Its constant factor, which can wait for the spare step, and the rest."""
    if entry.op == "neg":
        factor, rest = _scaled(entry.args[0])
        return -factor, rest
    if entry.op == "mul" and entry.args[0].is_constant:
        return entry.args[0].data, entry.args[1]
    return (entry.data, constant(1)) if entry.is_constant else (1.0, entry)
