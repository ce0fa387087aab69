"""From what users pass, a file or a loaded design, to its `Subject`."""

from pathlib import Path
from typing import Any

from rtobs.designs.design import Design
from rtobs.designs.stored import load_stored
from rtobs.targets.estimator_subject import EstimatorSubject
from rtobs.targets.subject import Subject


def subject_of(source: Any) -> Subject:
    stored = load_stored(source) if isinstance(source, str | Path) else source
    if isinstance(stored, Design):
        # A kind with calls or report sections of its own has a method `subject`.
        subject: Subject = getattr(stored.estimator, "subject", EstimatorSubject)(stored)
        return subject
    from rtobs.targets.controller_subject import ControllerSubject

    return ControllerSubject(stored)
