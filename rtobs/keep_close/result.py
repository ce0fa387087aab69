"""`CertifiedController`: a spec, its network and their certificate, as one versioned JSON file."""

from typing import Literal

import numpy as np

from rtobs.base.floats import Floats
from rtobs.base.records import located
from rtobs.base.stored_file import StoredFile
from rtobs.certificates.claim import Claim, at_most
from rtobs.codegen.program import Program
from rtobs.keep_close.bounds import Bound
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
    assumptions = [
        "The plant follows the spec's equations, with their constants and their values at rest"
        " worked out in double precision.",
        *_timing(controller),
        *(f"{node} stays within {list(loop.box[node])}." for node in (*loop.r, *loop.p)),
        *(f"{name} {block.describe()}." for name, block in spec.uncertainty.items()),
    ]
    starts = [f"{name} within {list(s.initial)}" for name, s in spec.states.items() if s.initial]
    where = f"{', '.join(starts)}, and any other state at 0" if starts else "every state at 0"
    assumptions.append(f"The plant and the reference model start together, with {where}.")
    conclusions = []
    for name in loop.outputs:
        conclusions += [
            f"{name} is never more than {at_most(proven.envelope[name], loop.unit(name))} from the"
            " reference model's.",
            f"From rest and up to any time T, the error in {name} has an L2 norm of at most"
            f" {_times_norm(proven.gamma[name])} (gamma), and a peak of at most"
            f" {_times_norm(proven.sigma[name])} (sigma), where ||r|| is the references' L2 norm.",
        ]
    reaches = ", ".join(f"|{name}| <= {at_most(reach)}" for name, reach in proven.reach.items())
    conclusions.append(f"Both loops stay in the ranges where the enclosures hold: {reaches}.")
    name = max(proven.gamma, key=lambda name: proven.gamma[name].value)
    largest = " (the largest)" if len(proven.gamma) > 1 else ""
    return Claim(
        headline=f"gamma is at most {at_most(proven.gamma[name].value)} for {name}{largest}",
        regional=True,
        assumptions=assumptions,
        conclusions=conclusions,
        error_bounds=proven.envelope,
    )


def _timing(controller: Controller) -> list[str]:
    spec = controller.loop.spec
    if spec.controller.hold:
        return [
            f"The generated {spec.controller.precision} code reads the true states every"
            f" {spec.dt} s, and its command acts at once and is held. Its rounding, at most"
            f" {at_most(controller.rounding().max())}, is covered.",
            "The references are constant over each step.",
        ]
    trim = ""
    if spec.controller.is_trimmed:
        offset = at_most(controller.residual_at_rest().magnitude.max())
        trim = f", less its offset from the ideal law at rest (at most {offset})"
    return [
        f"The network acts in continuous time and exact arithmetic{trim}. To cover the firmware's"
        " step and rounding, set hold = true under [controller]."
    ]


def _times_norm(bound: Bound) -> str:
    floor = f" + {at_most(bound.floor)} sqrt(T)" if bound.floor else ""
    return f"{at_most(bound.value)} ||r||{floor}"
