"""`Design`: a spec and its estimator's numbers, stored as one versioned JSON file."""

from typing import Any, Literal

from pydantic import PrivateAttr

from rtobs.base.errors import InputError
from rtobs.base.records import located
from rtobs.base.stored_file import StoredFile
from rtobs.certificates.claim import Claim
from rtobs.codegen.program import Program
from rtobs.designs.migrations import to_version_2
from rtobs.estimators.estimator import AnyEstimator, supporting_kind
from rtobs.frame.saving import save_whole_state
from rtobs.model.model import Model
from rtobs.model.spec import Spec


class Design(StoredFile):
    WRONG_FILE = "is not a design. Make one with `rtobs design`."
    MIGRATIONS = (to_version_2,)

    format: Literal["rtobs-design"] = "rtobs-design"
    version: Literal[2] = 2
    spec: Spec
    estimator: AnyEstimator
    baselines: dict[str, AnyEstimator] = {}
    notes: list[str] = []
    _verified: tuple[str, Claim | None] | None = PrivateAttr(None)
    _model: Model | None = PrivateAttr(None)

    @property
    def model(self) -> Model:
        if self._model is None or self._model.spec is not self.spec:
            model = Model(self.spec, self._source)
            with located(self._source):
                supporting_kind(model)
            self._model = model
        return self._model

    def verify(self) -> Claim | None:
        """Recheck the certificate exactly, or raise `CheckFailed`. None if it has none."""
        # Remembered by content, since a copy may differ and an array can be edited in place.
        content = self.model_dump_json(include={"spec", "estimator"})
        if self._verified is None or self._verified[0] != content:
            with located(self._source):
                self._verified = content, self.estimator.verify(self.model)
        return self._verified[1]

    def program(self) -> Program:
        model = self.model
        if model.precision.is_fixed and not self.estimator.supports.fixed_point:  # A baseline.
            model = Model(self.spec.in_precision("float32"))
        with located(self._source):
            program = self.estimator.program(model)
            if program.precision.is_fixed:
                program = self.estimator.in_integers(program, model)
        # Without defaults, so that a key which a later release adds leaves saved states valid.
        spec = self.spec.model_dump_json(exclude_defaults=True)
        save_whole_state(program, spec, self.estimator.without_defaults())
        return program

    def to_casadi(self) -> dict[str, Any]:
        """`casadi.Function`s: init(x0), step(state, u, y), model(x, u) and others."""
        from rtobs.designs.casadi_functions import casadi_functions  # CasADi imports slowly.

        if self.model.precision.is_fixed:
            raise InputError('CasADi has no fixed point. Design with precision = "float32" for it.')
        return casadi_functions(self.model, self.program())
