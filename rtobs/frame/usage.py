"""The loop of calls that opens an estimator's header."""

from rtobs.model.model import Model


def usage(name: str, title: str, model: Model) -> str:
    early = ", ".join(model.inputs[index] for index in model.sensed_inputs)
    reads = f"only {early}" if early else "nothing"
    loop = f"""status = {name}_correct(&s, u, y, x);  // reads {reads} of u
        // compute u from x, and apply it
        status |= {name}_predict(&s, u);"""
    y = "y" if model.sensors else "NULL"
    if not (model.sensors or model.spec.varying_dt):
        loop = f"status = {name}_step(&s, u, {y}, x);  // x is from before this u acts"
    if model.inputs_act_before:
        loop = f"status = {name}_step(&s, u, {y}, x);  // u is of the step that has just ended"
        if model.spec.varying_dt:
            loop = f"""status = {name}_predict(&s, u);  // the time that has just passed
        status |= {name}_correct(&s, u, {y}, x);"""
    if model.spec.varying_dt:
        loop = loop.replace(f"{name}_predict(&s, u)", f"{name}_advance(&s, u, seconds)")
    return f"""{title} for "{" ".join(model.name.split())}", in {model.precision.name}.

    {name}_state s;
    {name}_init(&s, NULL);
    for (;;) {{  // once every {model.dt:g} s
        {loop}
    }}"""
