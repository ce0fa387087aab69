"""A keep-close controller as a `Subject`."""

from typing import Any

from rtobs.base.errors import InputError
from rtobs.keep_close.result import CertifiedController
from rtobs.targets.subject import Signals, Subject


class ControllerSubject(Subject):
    design: CertifiedController
    title = "Network controller"

    def __init__(self, stored: CertifiedController) -> None:
        self.design, self.name = stored, stored.spec.name
        self.dt, self.budget = stored.spec.dt, stored.spec.budget

    def episodes(self, log: Any, rows: int, most_rows: int) -> list[Signals]:
        if log is not None:
            raise InputError("--log: a keep-close controller is replayed on its own scenarios.")
        x, r = self.design.stimulus(rows)
        return [{"x": x, "r": r}]
