"""Plants that no fixed gain certifies, for the envelope."""

import tomllib

from support.supervised import bicycle

TILT = """dt = 0.01
inputs.gyro = {}
states.tilt = { rate = "gyro - bias", angle = true, noise_std = 0.005, initial_std = 0.05 }
states.bias = { rate = "0", noise_std = 0.001, initial_std = 0.01 }
sensors.along = { measures = "9.81 * sin(tilt)", noise_std = 0.3 }
sensors.across = { measures = "9.81 * cos(tilt)", noise_std = 0.3 }
simulation.inputs.gyro = "1 + 2 * sin(t)"
"""
UNICYCLE = """dt = 0.05
inputs = { speed = {}, turn = {} }
states.x = { rate = "speed * cos(heading)", noise_std = 0.02, initial = 3, initial_std = 0.1 }
states.y = { rate = "speed * sin(heading)", noise_std = 0.02, initial_std = 0.1 }
states.heading = { rate = "turn", angle = true, noise_std = 0.01, initial = 1.6, initial_std = 0.1 }
sensors.first = { measures = "hypot(x - 10, y + 8)", noise_std = 0.1 }
sensors.second = { measures = "hypot(x + 9, y + 7)", noise_std = 0.1 }
sensors.third = { measures = "hypot(x, y - 12)", noise_std = 0.1 }
sensors.compass = { measures = "heading", noise_std = 0.05 }
simulation.inputs.speed = "1"
simulation.inputs.turn = "0.33 + 0.2 * (hypot(x, y) - 3) + 0.5 * cos(heading - atan2(y, x))"
"""
REACTOR = """dt = 0.01
inputs.coolant = {}
define.burn = "7.2e10 * exp(-8750 / heat) * fuel"
states.fuel = { rate = "1 - fuel - burn", noise_std = 0.005, initial = 0.9, initial_std = 0.02 }
define.warming = "350 - heat + 209 * burn + 2.09 * (coolant - heat)"
states.heat = { rate = "warming", noise_std = 0.5, initial = 320, initial_std = 0.5 }
sensors.thermometer = { measures = "heat", noise_std = 0.3 }
simulation.inputs.coolant = "296 + 3 * sin(0.5 * t)"
"""


def enveloped(name, **changes):
    if name == "bicycle":
        spec = bicycle()
        spec["simulation"] = {"inputs": spec.get("simulation", {}).get("inputs", {})}
    else:
        spec = tomllib.loads({"tilt": TILT, "unicycle": UNICYCLE, "reactor": REACTOR}[name])
    return spec | {"name": name, "estimator": {"kind": "ekf", "envelope": True}} | changes
