"""The spec's [budget] table."""

from rtobs.base.records import Count, Positive, Record


class Budget(Record):
    latency_us: Positive | None = None
    flash_bytes: Count | None = None
    ram_bytes: Count | None = None
    error: dict[str, Positive] = {}
    """The largest root-mean-square error of each named state, in its unit."""
    error_bounds: dict[str, Positive] = {}
    """The largest certified bound on each named state's error, in its unit."""
