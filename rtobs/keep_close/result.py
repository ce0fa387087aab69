"""`CertifiedController`: a spec, its network and their certificate, as one versioned JSON file."""

from typing import Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.base.stored_file import StoredFile
from rtobs.certificates.claim import Claim
from rtobs.certificates.figures import Deviation, Held, KeepCloseFigures
from rtobs.certificates.wording.keep_close import claim
from rtobs.codegen.program import Program
from rtobs.keep_close.certificate import DeviationCertificate, Proven
from rtobs.keep_close.controller import Controller
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.spec import KeepCloseSpec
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


def state_claim(controller: Controller, proven: Proven) -> Claim:
    """What a checked certificate says, in words."""
    loop, spec = controller.loop, controller.loop.spec
    held = trimmed = None
    if spec.controller.hold:
        held = Held(spec.controller.precision, spec.dt, controller.rounding().max())
    elif spec.controller.is_trimmed:
        trimmed = controller.residual_at_rest().magnitude.max()
    outputs = {
        name: Deviation(
            proven.envelope[name], loop.unit(name), proven.gamma[name], proven.sigma[name]
        )
        for name in loop.outputs
    }
    return claim(
        KeepCloseFigures(
            held=held,
            trimmed=trimmed,
            ranges={str(node): list(loop.box[node]) for node in (*loop.r, *loop.p)},
            uncertainties={name: block.describe() for name, block in spec.uncertainty.items()},
            starts={name: list(s.initial) for name, s in spec.states.items() if s.initial},
            outputs=outputs,
            reach=proven.reach,
        )
    )
