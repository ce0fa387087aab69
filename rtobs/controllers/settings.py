"""The spec's [controller] table."""

from rtobs.codegen.records import Record
from rtobs.model.language import Formula, Name


class ControllerSettings(Record):
    law: dict[Name, Formula] = {}
    """Inputs as expressions of the estimated states."""
