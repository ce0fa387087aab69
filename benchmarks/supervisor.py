"""What `certify = true` costs: accuracy in simulation, an emulated M4F's work, and design time."""

import time

import numpy as np
from common import example

from rtobs.designs.designer import build
from rtobs.designs.runtime import Runtime
from rtobs.estimators.supervisor.supervised import Supervisor
from rtobs.frame.status import Status
from rtobs.logs.accuracy import SETTLING_SHARE, errors
from rtobs.model.model import Model
from rtobs.simulation.simulator import Simulator
from rtobs.targets.comparison import board_cost

RUNS = 200


def outliers():
    spec = example("bicycle")
    for sensor in spec["sensors"].values():
        sensor["loss"] = "huber"
    spec["simulation"]["outliers"] = {"fraction": 0.1, "size": 3 / 0.0316}
    return spec


def lane():
    """The bicycle follows y = 0 within 0.3, with a poor sensor of y."""
    spec = example("bicycle")
    spec["states"]["y"] |= {"bounds": [-0.3, 0.3], "initial": 0.0, "initial_std": 0.1}
    spec["states"]["heading"] |= {"initial": 0.0, "initial_std": 0.1}
    spec["sensors"]["north"]["noise_std"] = 0.5
    spec["simulation"]["inputs"] = {"steer": "max(-0.5, min(0.5, -y - 1.2 * heading))"}
    return spec


def lossy():
    spec = example("bicycle")
    spec["simulation"]["missing"] = 0.05
    return spec


def late():
    spec = example("bicycle")
    spec["sensors"]["north"]["delay"] = 0.4
    return spec


SCENARIOS = {
    "Multi-rate bicycle": lambda: example("bicycle"),
    "10% outliers, Huber's loss": outliers,
    "Lane bound": lane,
    "Learned weights": lambda: example("bicycle-learned"),
    "5% of samples lost": lossy,
    "y two steps late": late,
}


def score(design, logs):
    """The RMSE over all states, and the status of every step."""
    runtime, squares, status = Runtime(design), [], []
    for log in logs:
        runtime.reset()
        estimates = runtime.run(log)
        error = errors(design.model, estimates.x.astype(float), log.truth)
        squares.append(error[int(SETTLING_SHARE * len(log)) :] ** 2)
        status.append(estimates.status)
    return np.sqrt(np.concatenate(squares).mean()), np.concatenate(status)


def without_supervisor(design):
    return design.changed(
        estimator=design.estimator.changed(supervisor=None),
        spec=design.spec.changed(estimator=design.spec.estimator.changed(certify=False)),
    )


def accuracy():
    print("| Scenario | MHE | Supervised | SUPERVISED | TOO_MANY_MISSED |\n|---|---|---|---|---|")
    for title, spec in SCENARIOS.items():
        design = build(Model.from_dict(spec()))
        simulator = Simulator(design.model, seed=1234)
        logs = [simulator.run(number) for number in range(RUNS)]
        ekf, _ = score(design.changed(estimator=design.baselines["EKF"]), logs)
        (alone, _), (held, status) = (score(d, logs) for d in (without_supervisor(design), design))
        flags = (Status.SUPERVISED, Status.TOO_MANY_MISSED)
        shares = " | ".join(f"{(status & flag > 0).mean():.2%}" for flag in flags)
        print(f"| {title} | {alone / ekf:.4f} | {held / ekf:.4f} | {shares} |")


def cost():
    print("\n| Bicycle | Instructions | Flash | RAM |\n|---|---|---|---|")
    design = build(Model.from_dict(example("bicycle")))
    for title, variant in (("MHE alone", without_supervisor(design)), ("Supervised", design)):
        found = board_cost(variant)
        sizes = f"{found.flash_bytes:,} | {found.ram_bytes:,}"
        print(f"| {title} | {found.instructions:,.0f} | {sizes} |")


def chain(states, sensors, period):
    """Coupled pendulums, the last sensor of which is slow."""
    names = [f"x{i}" for i in range(states)]
    rates = [f"-0.2 * {x} + 0.5 * sin({names[i - 1]})" for i, x in enumerate(names)]
    table = {
        f"y{j}": {"measures": names[j * states // sensors], "noise_std": 0.05}
        for j in range(sensors)
    }
    table[f"y{sensors - 1}"]["period"] = 0.1 * period
    equations = {
        x: {"next": f"{x} + dt * ({r})", "noise_std": 0.01}
        for x, r in zip(names, rates, strict=True)
    }
    return {"name": "chain", "dt": 0.1, "states": equations, "sensors": table}


def design_time():
    print("\n| States, sensors, steps in the cycle | Design | Verify |\n|---|---|---|")
    for size in ((3, 3, 3), (15, 10, 1), (4, 2, 100)):
        model, start = Model.from_dict(chain(*size)), time.process_time()
        supervisor, middle = Supervisor.design(model), time.process_time()
        supervisor.verify(model)
        print(
            f"| {str(size)[1:-1]} | {middle - start:.2f} s | {time.process_time() - middle:.2f} s |"
        )


if __name__ == "__main__":
    accuracy()
    cost()
    design_time()
