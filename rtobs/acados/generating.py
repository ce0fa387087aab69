"""The C library of an MHE that acados solves: the same functions, in double precision."""

import copy
from dataclasses import replace
from functools import cached_property

from rtobs.acados.steps import AcadosSteps
from rtobs.base.errors import InputError
from rtobs.codegen.acados.installation import Installation
from rtobs.codegen.acados.solver_files import solver_files
from rtobs.codegen.arrays import Array
from rtobs.codegen.c_printer import CLibrary, print_c, templates
from rtobs.codegen.expr import Exprs
from rtobs.codegen.program import Program
from rtobs.designs.design import Design
from rtobs.estimators.estimator import require_plain_equations
from rtobs.estimators.kalman.kinds import Mhe
from rtobs.estimators.kalman.short_cuts import NO_SHORT_CUTS
from rtobs.frame.frame import Frame, Steps
from rtobs.model.model import Model


class _SplitFrame(Frame):
    """`prepare` receives the samples, and keeps them for the rest of `correct`."""

    def __init__(self, model: Model, title: str) -> None:
        super().__init__(model, title)
        self._samples = self.program.state("received", len(model.sensors), doc="By prepare.")

    def _received(self, steps: Steps, inputs: Exprs, y: Array) -> Array:
        return self._samples

    def add_prepare(self, steps: AcadosSteps, outer: Steps) -> None:
        def prepare(u: Array, y: Array) -> None:
            inputs = self._inputs(u, self.model.sensed_inputs)
            self._samples.write(Frame._received(self, outer, inputs, y).read())
            steps.prepare(inputs, self._samples)

        sizes = {"u": len(self.model.inputs), "y": len(self.model.sensors)}
        self.program.function("prepare", prepare, sizes, doc="The part of correct before acados.")


class AcadosLibrary:
    def __init__(self, design: object) -> None:
        if not isinstance(design, Design) or not isinstance(mhe := design.estimator, Mhe):
            raise InputError('The acados backend is only for kind = "mhe". Use the default one.')
        spec = design.spec
        if spec.varying_substeps:  # Its stages are straight code, so it only flags a stiff step.
            spec = spec.changed(varying_substeps=False, substeps=None)
        refusal = "The acados backend cannot {}. Use rtobs's own."
        require_plain_equations(Model(spec), refusal, "exponential")
        self.acados = Installation()
        mhe = mhe.changed(short_cuts=NO_SHORT_CUTS)  # The arrival cost is kept in factors.
        self.model = Model(spec.in_precision("float64"))
        frame = _SplitFrame(self.model.adjustable, f"{mhe.title}, solved by acados,")
        steps = AcadosSteps(mhe.stages(frame), mhe.horizon, mhe.discount)
        outer = mhe.supervisor.wrap(frame, steps) if mhe.supervisor else steps
        self.program = frame.assemble(outer)
        self.problem = steps.stage.problem(mhe.horizon, mhe.iterations)
        frame.add_prepare(steps, outer)
        self._mhe = mhe

    @cached_property
    def twin(self) -> Program:
        """The default backend's program for the same problem."""
        return self._mhe.program(self.model)

    @cached_property
    def front(self) -> CLibrary:
        """The two files that callers see."""
        name, files = self.program.name, self.files
        return CLibrary(name, files[f"{name}.h"], files[f"{name}.c"], self._core.fingerprint)

    @cached_property
    def _core(self) -> CLibrary:
        """Only the halves of correct are printed; a template puts acados between them."""
        halves, functions = copy.copy(self.program), self.program.functions
        halves.functions = {key: entry for key, entry in functions.items() if key != "step"}
        doc = "The part of correct after acados."
        halves.functions["correct"] = replace(functions["correct"], name="finish", doc=doc)
        return print_c(halves)

    @cached_property
    def files(self) -> dict[str, str]:
        """By path: the library, acados's sources, and a Makefile."""
        name, functions = self.program.name, self.program.functions
        core, environment = self._core, templates("rtobs.acados")
        context = {"name": name, "NAME": name.upper(), "functions": functions}
        callers = {
            f"{name}.{suffix}": environment.get_template(f"library.{suffix}.j2").render(context)
            for suffix in "hc"
        }
        callers |= {f"{name}_core.h": core.header, f"{name}_core.c": core.source}
        return solver_files(name, self.problem, self.acados, callers)
