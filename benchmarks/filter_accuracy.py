"""The MHE against a tuned EKF, and against the strongest cheap filter, on the bicycle.

The tuned EKF is written here in NumPy. All six of its noise levels are tuned on the very runs that
are scored, which favours it. The RMSE is that of the whole state vector, over every row.
"""

import numpy as np
from common import example
from scipy import optimize

import rtobs
from rtobs.designs.designer import build
from rtobs.simulation.simulator import Simulator

RUNS, ROWS = 200, 150


def multi_rate():
    return example("bicycle")


def outliers():
    spec = multi_rate()
    spec["estimator"]["certify"] = False
    spec["simulation"]["outliers"] = {"fraction": 0.1, "size": 3 / 0.0316}
    for sensor in spec["sensors"].values():
        sensor["loss"] = "huber"
    return spec


def learned():
    return example("bicycle-learned")


def learned_linear():
    spec = learned()
    for sensor in spec["simulation"]["sensors"].values():
        sensor["noise_std"] = "0.03 + 0.97 * (1 + sin(heading)) / 2"
    return spec


def lane():
    """A rider keeps the heading straight, between kerbs 0.3 m to either side."""
    spec = multi_rate()
    spec["estimator"]["certify"] = False
    spec["states"]["y"] |= {"initial": 0.0, "bounds": [-0.3, 0.3]}
    spec["states"]["heading"] |= {"initial": 0.0, "initial_std": 0.1}
    spec["sensors"]["north"]["noise_std"] = 0.5
    for sensor in spec["sensors"].values():
        del sensor["period"]
    spec["simulation"]["inputs"] = {"steer": "clip(-0.5 * heading, -0.5, 0.5)"}
    return spec


TRUE_NOISE = {learned: lambda share: 0.03**share, learned_linear: lambda share: 0.03 + 0.97 * share}


def rmse(model, x, truth):
    error = x - truth
    error[..., model.state_space.wraps] = np.angle(np.exp(1j * error[..., model.state_space.wraps]))
    return np.sqrt((error**2).sum(axis=-1).mean())


def textbook_ekf(model, u, y, stds, told=None):
    """All runs at once; the last axis is the run. `told` is each row's true position noise."""
    x = np.tile(model.initial[:, None], RUNS)
    p, estimates = np.tile(np.diag(model.noise.initial_std**2)[..., None], RUNS), []
    for k, (steer, samples) in enumerate(zip(u.T[0], y.transpose(1, 2, 0), strict=True)):
        for j in np.flatnonzero(~np.isnan(samples[:, 0])):
            std = told[:, k] if told is not None and j < 2 else stds[3 + j]
            gain, innovation = p[j] / (p[j, j] + std**2), samples[j] - x[j]
            if model.state_space.wraps[j]:
                innovation = (innovation + np.pi) % (2 * np.pi) - np.pi
            x, p = x + gain * innovation, p - gain[:, None] * p[j]
        estimates.append(x)
        slip = np.arctan(0.5 * np.tan(steer))
        move = 0.6 * np.array([np.cos(x[2] + slip), np.sin(x[2] + slip), 2 * np.sin(slip)])
        turn = np.array([-move[1], move[0], 0 * slip])
        x, p = x + move, p + turn[:, None] * p[2]
        p = p + p[:, 2, None] * turn + np.diag(stds[:3] ** 2)[..., None]
    return np.transpose(estimates, (2, 0, 1))


def tuned_rmse(model, u, y, truth):
    def loss(logarithms):
        return np.log(rmse(model, textbook_ekf(model, u, y, np.exp(logarithms)), truth))

    start = np.log([*model.noise.process_std, *np.nanstd(y - truth, axis=(0, 1)).clip(max=1)])
    start = min(start, np.log([*model.noise.process_std, *model.noise.sensor_std]), key=loss)
    return np.exp(optimize.minimize(loss, start, method="L-BFGS-B", options={"ftol": 1e-5}).fun)


def estimates(design, logs):
    estimator, found = rtobs.Runtime(design), []
    for log in logs:
        estimator.reset()
        found.append(estimator.run(log).x)
    return np.array(found, dtype=float)


def main():
    scenarios = {
        "Multi-rate, certified": multi_rate,
        "The same with 10% outliers of 3 m or rad, Huber's loss": outliers,
        "Learned weights, certified; position noise goes geometrically from 0.03 to 1 m": learned,
        "The same, but linearly from 0.03 to 1 m": learned_linear,
        "A lane of 0.3 m to either side, with 0.5 m of noise across it": lane,
    }
    print("| Scenario | Tuned EKF's RMSE | MHE over it | Cheap filter over it |\n|---|---|---|---|")
    for name, spec in scenarios.items():
        model = rtobs.Model.from_dict(spec())
        design, simulator = build(model), Simulator(model)
        logs = [simulator.run(number, ROWS) for number in range(RUNS)]
        u, y, truth = (np.array([getattr(log, key) for log in logs]) for key in ("u", "y", "truth"))
        tuned, (title, cheap) = tuned_rmse(model, u, y, truth), [*design.baselines.items()][-1]
        ours, theirs = (
            rmse(model, estimates(design.changed(estimator=estimator), logs), truth) / tuned
            for estimator in (design.estimator, cheap)
        )
        print(f"| {name} | {tuned:.4f} | {ours:.3f} | {theirs:.3f}, {title} |")
        if spec in TRUE_NOISE:
            told = TRUE_NOISE[spec]((1 + np.sin(truth[..., 2])) / 2)
            x = textbook_ekf(
                model, u, y, np.r_[model.noise.process_std, model.noise.sensor_std], told
            )
            print(f"| An EKF that is told that noise | | | {rmse(model, x, truth) / tuned:.3f} |")


if __name__ == "__main__":
    main()
