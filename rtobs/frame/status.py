"""The status flags that every estimator returns."""

from enum import IntFlag


class Status(IntFlag):
    BAD_INPUT = 1
    BAD_SAMPLE = 2
    TOO_MANY_MISSED = 4
    OUT_OF_RANGE = 8
    LARGE_INNOVATION = 16
    RESET = 32
    INFEASIBLE = 64
    SUPERVISED = 128
    WEIGHTS_REFUSED = 256


MEANINGS = {
    Status.BAD_INPUT: "An input was NaN, infinite or absurd; its last good value was used.",
    Status.BAD_SAMPLE: "A sample was infinite or absurd; it was treated as missing.",
    Status.TOO_MANY_MISSED: "Samples strayed further from their schedule than is certified.",
    Status.OUT_OF_RANGE: "The estimate or an input is outside the certified range.",
    Status.LARGE_INNOVATION: "A sample is further from its prediction than the certificate allows.",
    Status.RESET: "The estimate overflowed, and restarted from the initial state.",
    Status.INFEASIBLE: "The samples contradict the constraints; this is the best compromise.",
    Status.SUPERVISED: "The certified observer overruled part of the estimate.",
    Status.WEIGHTS_REFUSED: "The saved weights are damaged or another design's; nothing changed.",
}
