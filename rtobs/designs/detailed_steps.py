"""Steps that only Python has. They give the outputs, innovations and other details too."""

from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.expr import REAL
from rtobs.codegen.program import Program
from rtobs.frame.stepping import record_step
from rtobs.model.model import Model


def flags_each_sensor(program: Program) -> bool:
    return any(field.name == "sensor_status" for field in program.fields())


def add_detailed_steps(program: Program, model: Model) -> None:
    functions = program.functions
    inputs, y, x = (memory.size for memory in functions["step"].arguments)
    fields = {memory.name: program.view(memory) for memory in program.memories}

    if program.precision.is_fixed:
        program.scales["innovation"] = program.scales.get("s->innovation", [])[:y]
        program.scales["outputs"] = program.scales.get("out", [])

    def add(name: str, extras: dict[str, int]) -> None:
        def step(u: Array, y: Array, x: Array, *arrays: Array) -> None:
            def look() -> None:
                for key, array in zip(extras, arrays, strict=True):
                    if key in ("innovation", "sensor_status"):
                        values = fields[key].read()[: len(array)]
                        array.write(
                            [v if v.type is program.number else ops.cast(v, REAL) for v in values]
                        )
                    else:
                        program.call(
                            functions[key], *(u.part(0, inputs), x) * (key == "outputs"), array
                        )

            record_step(program, model, u, y, x, look)

        program.function(
            name, step, {"u": inputs + model.spec.varying_dt, "y": y}, {"x": x} | extras
        )

    sizes = {
        key: functions[key].arguments[-1].size
        for key in ("std", "envelope", "outputs")
        if key in functions
    }
    flags = {"sensor_status": len(model.measures)} if flags_each_sensor(program) else {}
    add("detailed_step", {"innovation": y} | sizes | flags)
    if model.outputs or model.spec.varying_dt:
        add("logged_step", {"outputs": sizes["outputs"]} if model.outputs else {})
