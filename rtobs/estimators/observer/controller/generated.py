"""The controller in the generated code, and what the certificate says of it."""

from rtobs.base.errors import CheckFailed
from rtobs.certificates.claim import Claim, at_least, at_most
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.estimators.observer.controller.certificate import NetworkController, require_fitting
from rtobs.estimators.observer.guarantee import Guarantee
from rtobs.estimators.observer.wording import listed
from rtobs.frame.frame import Frame
from rtobs.frame.status import Status
from rtobs.model.control_laws import laws_of
from rtobs.model.model import Model


def kind_of(model: Model) -> str | None:
    return model.spec.controller.kind if model.spec.controller else None


def add_control(frame: Frame, controller: NetworkController | None) -> None:
    """Add `control(x) -> u`, where the design has a controller."""
    program, model = frame.program, frame.model
    if controller is None and kind_of(model) != "rejecting":
        return

    def commands(x: Exprs) -> Exprs:
        if controller:
            require_fitting(model, controller.network)
            return controller.network.record(program, x)
        laws = [model.scope.expression("controller", law) for law in laws_of(model).values()]
        return substitute(as_exprs(laws), dict(zip(model.x, x, strict=True)))

    def control(x: Array, u: Array) -> None:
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


def with_controller(
    claim: Claim, observer: Guarantee, controller: NetworkController | None
) -> Claim:
    """The observer's checked claim, extended to its controller."""
    model = observer.plant.model
    if controller is None:
        if kind_of(model) == "network":
            raise CheckFailed("the spec asks for a network controller, but the design has none.")
        remark = "The rejecting law's loop is not certified; these bounds hold for any input."
        return claim.changed(conclusions=[*claim.conclusions, *[remark] * bool(kind_of(model))])
    bounds, states = controller.verify(observer), model.spec.states
    rate = at_least(bounds.decay_rate)
    assumption = "For the controller: each step's input is its command for that step's estimate"
    if any(entry.range for entry in model.spec.inputs.values()):
        assumption += ", and never needs clipping to its range; OUT_OF_RANGE is set if it does"
    conclusion = (
        "Under the controller, with every sample on schedule, the state ends within:"
        f" {listed(states, bounds.settled, at_most)}. The rest dies out at least as fast as"
        f" exp(-{rate} t). From a state within {listed(states, bounds.start, at_least)}, and an"
        " initial error as above, it is at most that factor times:"
        f" {listed(states, bounds.transient, at_most)}. The controller's own rounding is not"
        " covered."
    )
    return claim.changed(
        headline=f"{claim.headline}; the controlled state decays at {rate}/s or faster",
        assumptions=[*claim.assumptions, f"{assumption}."],
        conclusions=[*claim.conclusions, conclusion],
    )
