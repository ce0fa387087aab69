"""Small models for tests, written briefly."""

from rtobs.model.model import Model


def model_of(states, sensors=None, dt=0.01, **tables):
    """A state given as text is its rate; a sensor given as text is what it measures."""
    sensors = sensors or {"y": next(iter(states))}
    return Model.from_dict(
        {
            "name": "test",
            "dt": dt,
            "states": {n: {"rate": s} if isinstance(s, str) else s for n, s in states.items()},
            "sensors": {
                n: {"noise_std": 0.01} | ({"measures": s} if isinstance(s, str) else s)
                for n, s in sensors.items()
            },
            **tables,
        }
    )


def certain(rate, initial, **keys):
    """A state that starts exactly there."""
    return {"rate": rate, "initial": float(initial), "initial_std": 0.0, **keys}
