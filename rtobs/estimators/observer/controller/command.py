"""The generated function that turns an estimate into a command."""

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.observer.controller.certificate import NetworkController, require_fitting
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.control_laws import gain_ratio, laws_of


def add_control(frame: Frame, controller: NetworkController | None) -> None:
    """Add `control(x) -> u`, where the design has a controller."""
    program, model = frame.program, frame.model
    if controller is None and model.spec.controller_kind != "rejecting":
        return

    def commands(x: Exprs) -> Exprs:
        if controller:
            require_fitting(model, controller.network)
            return controller.network.record(program, x)
        laws = [model.scope.expression("controller", law) for law in laws_of(model).values()]
        return substitute(as_exprs([gain_ratio(model) * law for law in laws]), model.bind(x))

    def control(x: Array, u: Array) -> None:
        program.note("Work out the command, and hold it within the inputs' ranges.")
        program.names.stand_for(x.read(), model.x)
        asked = commands(x.read())
        usable = ops.total(abs(value) for value in (*x.read(), *asked)) < frame.absurd
        program.flag(ops.select(usable, 0, int(Status.BAD_INPUT)))
        values = as_exprs([ops.select(usable, value, 0.0) for value in asked])
        for i, entry in enumerate(model.spec.inputs.values()):
            if entry.range:
                outside = (values[i] < entry.range[0]) | (values[i] > entry.range[1])
                program.flag(ops.select(outside, int(Status.OUT_OF_RANGE), 0))
                values[i] = ops.clip(values[i], *entry.range)
        u.write(values)

    doc = "The command u for the estimate x, within its ranges; 0 if x is NaN or absurd."
    program.function("control", control, {"x": len(model.x)}, {"u": len(model.u)}, doc=doc)
    call = f"status |= {program.name}_control(&s, x, u);  // then apply u"
    program.doc = program.doc.replace("// compute u from x, and apply it", call)
