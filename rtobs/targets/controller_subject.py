"""A keep-close controller as a `Subject`."""

from typing import Any

from rtobs.base.errors import InputError
from rtobs.certificates.claim import Claim
from rtobs.codegen.program import Program
from rtobs.keep_close.result import CertifiedController
from rtobs.targets.subject import Signals, Subject


class ControllerSubject(Subject):
    title = "Network controller"

    def __init__(self, stored: CertifiedController) -> None:
        self.stored, self.name = stored, stored.spec.name
        self.dt, self.budget = stored.spec.dt, stored.spec.budget

    def verify(self) -> Claim:
        return self.stored.verify()

    def program(self) -> Program:
        return self.stored.program()

    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        if log is not None:
            raise InputError("--log: a keep-close controller is replayed on its own scenarios.")
        x, r = self.stored.stimulus(rows)
        return [{"x": x, "r": r}]
