"""A filter that moves its covariance on once in each round of turns, when no sensor has one.

The other steps only add their Jacobian's terms and their noise to sums. `trial.py` checks that the
covariance changes little within a round.
"""

import numpy as np

from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.matrices import product
from rtobs.estimators.kalman.ekf import Track
from rtobs.estimators.kalman.plain import PlainGaussian
from rtobs.estimators.kalman.sparse_jacobian import less_identity
from rtobs.estimators.kalman.stages import Stages


class TrackInRounds(Track):
    def __init__(self, stages: Stages, name: str, doc: str) -> None:
        super().__init__(stages, name, doc)
        motion, process = stages.motion, stages.process
        terms = self._terms(stages.model.x, np.concatenate([motion.symbols, process.symbols]))
        self._places = {
            _unsigned(entry): place
            for place, entry in enumerate(terms.flat)
            if not entry.is_constant
        }
        self._form = terms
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
        motion = self.stages.motion
        program.names.stand_for([*point, *driven], [*motion.model.x, *motion.terms])
        terms, places = self._terms(point, driven).ravel(), [*self._places.values()]
        self._sums.write(self._sums.read() + terms[places] * [*map(_sign, self._form.flat[places])])
        program.forget(self._sums)
        program.note("On the round's spare step, predict the covariance over the whole round.")
        with program.when(turns.is_spare()):
            sums = dict(zip(self._places, self._sums.read(), strict=True))
            whole = [
                turns.round * entry if entry.is_constant else _sign(entry) * sums[_unsigned(entry)]
                for entry in self._form.flat
            ]
            change, noise = as_exprs(whole).reshape(self._form.shape)
            assert isinstance(self.belief, PlainGaussian)
            self.belief.transform([change + np.eye(len(change))], noise)
            program.note("Begin the next round.")
            self._sums.write(0.0)
        return motion.linearised(point, driven)[0]

    def _terms(self, point: Exprs, driven: Exprs) -> Exprs:
        """A step's Jacobian less the identity, and the covariance of its noise."""
        jacobian, *later = self.stages.motion.linearised(point, driven)[1]
        for factor in later:
            jacobian = product(factor, jacobian)
        noise = self.stages.noise(as_exprs([]), (point, driven)).covariance()
        return as_exprs([less_identity(jacobian), np.where(np.tri(len(noise)), noise.T, noise)])


def _sign(entry: Expr) -> float:
    return -1.0 if entry.op == "neg" else 1.0


def _unsigned(entry: Expr) -> Expr:
    return _sign(entry) * entry
