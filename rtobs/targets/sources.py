"""From what users pass, a file or a loaded design, to its `Subject`."""

from pathlib import Path
from typing import Any

from rtobs.designs.design import Design
from rtobs.targets.estimator_subject import EstimatorSubject
from rtobs.targets.identifier_subject import IdentifierSubject
from rtobs.targets.observer_subject import ObserverSubject
from rtobs.targets.stored import load_stored
from rtobs.targets.subject import Subject

# The kinds with calls or report sections of their own.
_SUBJECTS: dict[str, type[EstimatorSubject]] = {
    "luenberger": ObserverSubject,
    "neural": ObserverSubject,
    "identifier": IdentifierSubject,
}


def subject_of(source: Any) -> Subject:
    stored = load_stored(source) if isinstance(source, str | Path) else source
    if isinstance(stored, Design):
        return _SUBJECTS.get(stored.estimator.kind, EstimatorSubject)(stored)
    from rtobs.targets.controller_subject import ControllerSubject

    return ControllerSubject(stored)
