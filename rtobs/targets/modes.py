"""The ways to drive a target. The command line needs these before anything heavy is loaded."""

from enum import StrEnum


class Mode(StrEnum):
    REPLAY = "replay"
    CLOSED_LOOP = "closed-loop"
    FREE_RUN = "free-run"
