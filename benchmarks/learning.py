"""Learning on the target: accuracy beside the baselines, bounded weights, and cost on the M4F.

Accuracy is measured on simulated runs that tuning did not use. Instructions are emulated, with the
state overwritten between calls so that the rare branches are taken, alone and together.
"""

import time
from itertools import product

import numpy as np

from rtobs.designs.designer import design
from rtobs.designs.runtime import Runtime, estimate
from rtobs.frame.status import Status
from rtobs.hil.calls import Calls
from rtobs.hil.session import run_on_board
from rtobs.identification.identifier import Identifier
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from rtobs.targets.catalogue import EXAMPLES
from rtobs.targets.comparison import board_cost

LONG_RUN = 10_000_000
ARGUMENTS, VALUES = {"x1": (-1, 1), "x2": (-1, 1)}, {"y1": (-1, 1), "y2": (-1, 1.5)}
FREQUENCIES = [(1.1, 0.73), (2.0, 0.14), (0.5, 0.83), (3.0, 2.3)]
# Both sides of the projection, the learner's two restarts, and the observer's.
OBSERVER_FAULTS = {"weights": [9, -9], "covariance": [np.inf], "offset": [1e30], "x": [2e18]}
# The output layer's shrinking, the hidden layer's ball, and a gate that is shut or wide open.
IDENTIFIER_FAULTS = {"output_size": [1e3], "hidden": [15], "gate": [-1, 1e9]}


def example(name):
    return Model.load(EXAMPLES / f"{name}.toml")


def rms_length(errors):
    return float(np.sqrt((errors**2).sum(axis=1).mean()))


def versions(built):
    others = {title: built.changed(estimator=each) for title, each in built.baselines.items()}
    return {"Network": built, **others}


def with_both_neurons_unknown(model):
    spec = model.spec.model_dump(exclude_unset=True)
    spec["simulation"]["states"]["x1"]["rate"] = spec["states"]["x1"]["rate"]
    spec["states"]["x1"]["rate"] = "u1 - 2.3 * x1"
    spec["estimator"] = {"kind": "adaptive", "unknown": {"x1": 2.5, "x2": 2.5}, "window": 0.05}
    return Model.from_dict(spec)


def run_with_faults(program, faults, before, after):
    """For each combination of faults: the calls `before`, those faults, and the calls `after`."""
    fields = {field.name: program.view(field).part(0, field.size) for field in program.fields()}
    for name in faults:

        def spoil(value, field=fields[name]):
            field.write(value[0])

        program.function(f"spoil_{name}", spoil, {"value": 1})
    calls = []
    for values in product(*([None, *choices] for choices in faults.values())):
        chosen = [pair for pair in zip(faults, values, strict=True) if pair[1] is not None]
        calls += [*before, *(Calls.once(f"spoil_{name}", [v]) for name, v in chosen), *after]
    run = run_on_board(program, calls, "cortex-m4f")
    assert run.matches, run.error or run.first_mismatch
    return run


def worst_observer_step(built, log):
    """The slowest `correct`, plus the slowest `predict`, plus what `step` adds to the two."""
    u, y = log.u[:20], log.y[:20]
    start, halves = Calls.once("init", built.model.initial), {"correct": (u, y), "predict": (u,)}
    before = [start, Calls({"step": (u, y)}), start, Calls(halves, "halves")]
    before.append(Calls.once("correct", log.u[20], log.y[20]))
    after = [Calls({"predict": (u[:2],)})]
    after += [Calls.once("correct", u[0], y[0] + error) for error in (1e9, np.inf, np.nan)]
    after.append(Calls.once("predict", u[0] * np.nan))
    run = run_with_faults(built.program(), OBSERVER_FAULTS, before, after)
    assert (run.status("predict") & Status.RESET).any()
    ordinary = sum(run.cost(name, "halves").instructions for name in halves)
    added = (run.cost("step").instructions - ordinary).max()
    return added + sum(run.cost(name).instructions.max() for name in halves)


def observer(title, model, skipped):
    built, logs = design(model), [Simulator(model).run(number) for number in range(5)]
    start, scores = int(skipped * len(logs[0])), {}
    for name, version in versions(built).items():
        errors = [(estimate(version, log).x - log.truth)[start:] for log in logs]
        scores[name] = rms_length(np.concatenate(errors))
    listed = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
    ratio, cost = scores["Network"] / scores["Plain integrator"], board_cost(built)
    print(f"{title}: RMSE {listed}; ratio {ratio:.2f}")
    memory = f"{cost.flash_bytes} B flash, {cost.ram_bytes} B RAM"
    instructions = max(cost.instructions, worst_observer_step(built, logs[0]))
    print(f"  {instructions:.0f} instructions, {memory}")
    return built, logs[0]


def observer_long_run(title, built, log):
    runtime, largest, started = Runtime(built), 0.0, time.process_time()
    for _ in range(-(-LONG_RUN // len(log))):
        x = runtime.run(log).x
        largest = np.maximum(largest, abs(runtime.state["weights"]).max())
    seconds, last = time.process_time() - started, rms_length((x - log.truth)[len(log) // 10 :])
    print(f"  {title}: largest weight {largest:.2f}, last RMSE {last:.4f}, {seconds:.1f} s of CPU")


def function(x):
    a, b = x.T
    return np.c_[b * np.sin(2 * a), a**2 - np.cos(2 * b)]


def path(frequencies):
    return np.sin(np.outer(np.arange(100_000) * 0.001, frequencies) + np.array([0, 1]))


def worst_identifier_step(**settings):
    x = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    odd = np.array(list(product([0.5, 9, np.nan], repeat=4)))
    before = [Calls.once("init"), Calls({"step": (x, function(x))})]
    after = [Calls({"step": (odd[:, :2], odd[:, 2:])})]
    program = Identifier(ARGUMENTS, VALUES, **settings).program
    return (
        run_with_faults(program, IDENTIFIER_FAULTS, before, after).cost("step").instructions.max()
    )


def identifier(title, **settings):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2)
    scores = []
    for seed, frequencies in enumerate(FREQUENCIES):
        learner, x = Identifier(ARGUMENTS, VALUES, seed=seed, **settings), path(frequencies)
        learner.run(x, function(x))
        scores.append(rms_length(learner.evaluate(grid) - function(grid)))
    calls = [Calls.once("init"), Calls({"step": (x[::50], function(x[::50]))})]
    run = run_on_board(learner.program, calls, "cortex-m4f")
    print(f"Identifier, {title}: frozen RMSE {min(scores):.3f} to {max(scores):.3f}")
    instructions = max(run.cost("step").instructions.max(), worst_identifier_step(**settings))
    print(f"  {instructions:.0f} instructions, {run.flash_bytes} B flash, {run.ram_bytes} B RAM")
    return learner


def identifier_long_run(title, learner, x):
    rng, largest = np.random.default_rng(0), np.zeros(2)
    learner.reset()
    for _ in range(LONG_RUN // len(x)):
        learner.run(x, function(x) + 0.01 * rng.standard_normal(x.shape))
        sizes = [abs(learner.state[layer]).max() for layer in ("output", "hidden")]
        largest = np.maximum(largest, sizes)
    print(f"  {title}: largest output weight {largest[0]:.2f}, hidden {largest[1]:.2f}")


def force_control():
    built = design(example("force-control"))
    for name, version in versions(built).items():
        runtime = Runtime(version)
        log = Simulator(built.model).close_loop(runtime.correct, runtime.predict)[3000:]
        error = log.truth[:, 2] - 18 - 10 * np.sin(1.7 * log.t)
        print(f"force-control, {name}: the force is {np.sqrt(np.mean(error**2)):.2f} N RMS off")


def main():
    built, log = observer("memristor-2, whole run", example("memristor-2"), 0)
    observer_long_run("ten million steps at rest", built, log[len(log) // 2 :])
    observer("memristor-3, whole run", example("memristor-3"), 0)
    excited = example("memristor-excited")
    built, log = observer("memristor-excited, after its first tenth", excited, 0.1)
    observer_long_run("ten million steps, excited", built, log)
    observer("The same with both neurons unknown", with_both_neurons_unknown(excited), 0.1)
    for title, settings in (("basic law", {"replay": 0}), ("with replay", {})):
        learner = identifier(title, **settings)
        identifier_long_run("ten million steps, excited", learner, path(FREQUENCIES[0]))
        identifier_long_run("ten million steps at rest", learner, path((0, 0)))
    force_control()


if __name__ == "__main__":
    main()
