"""Which states can start from a sample."""

from rtobs.codegen.graph import symbols_in
from rtobs.model.linear import summands
from rtobs.model.model import Model


def direct_sensors(model: Model) -> dict[int, dict[int, float]]:
    """For each state that has no start: the sensors that measure it alone, with their scales."""
    states, found = [*model.spec.states.values()], dict[int, dict[int, float]]()
    places = {x: i for i, x in enumerate(model.x)}
    for j, measure in enumerate(model.measures[: len(model.sensors)]):
        terms = summands(measure)
        moving = [term for term in terms if not symbols_in([term]).isdisjoint(places)]
        if len(moving) == 1 and moving[0] in places and j not in model.formulas.conditions:
            state = states[i := places[moving[0]]]
            if state.initial is None and state.initial_std is None:
                found.setdefault(i, {})[j] = terms[moving[0]]
    return found
