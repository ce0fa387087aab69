"""`CertifiedController`: a spec, its network and their certificate, as one versioned JSON file."""

from typing import Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.base.stored_file import StoredFile
from rtobs.certificates.claim import Claim
from rtobs.codegen.program import Program
from rtobs.keep_close.certificate import DeviationCertificate, Proven
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.spec import KeepCloseSpec
from rtobs.keep_close.statement import state_claim
from rtobs.networks.network import Network


class CertifiedController(StoredFile):
    WRONG_FILE = "is not a certified controller. Make one with `rtobs keep-close`."
    INDENT = None

    format: Literal["rtobs-keep-close"] = "rtobs-keep-close"
    version: Literal[1] = 1
    spec: KeepCloseSpec
    network: Network
    certificate: DeviationCertificate

    def controller(self) -> Controller:
        with located(self._source):
            return Controller(ClosedLoop(self.spec), self.network)

    def bounds(self) -> Proven:
        """Recheck the certificate exactly, or raise `CheckFailed`."""
        with located(self._source):
            return self.certificate.check(self.controller())

    def verify(self) -> Claim:
        return state_claim(self.controller(), self.bounds())

    def program(self) -> Program:
        return self.controller().program()

    def stimulus(self, rows: int) -> tuple[Floats, Floats]:
        """States and references to replay: the scenarios in closed loop, evenly sampled."""
        from rtobs.keep_close.scenarios import scenario_runners
        from rtobs.keep_close.simulation import LoopSimulator

        controller = self.controller()
        simulator = LoopSimulator(controller)
        deltas = np.full(simulator.delta_count, 0.5)
        runs = [runner.run(simulator, deltas) for runner in scenario_runners(controller.loop)]
        table = np.vstack([np.c_[run.x, run.r] for run in runs])
        places = np.linspace(0, len(table) - 1, rows)
        sampled = [np.interp(places, np.arange(len(table)), column) for column in table.T]
        x, r = np.hsplit(np.transpose(sampled), [len(self.spec.states)])
        return x, r
