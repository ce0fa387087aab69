"""The spec's [log] table."""

from rtobs.codegen.records import Record


class LogSettings(Record):
    time: str = "t"
