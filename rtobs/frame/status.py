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
    LEFT_OUT = 512
    INCONSISTENT = 1024
    FROZEN = 2048
    SATURATED = 4096
    IMPRECISE = 8192
    TOO_STIFF = 16384
    BEYOND_TRAINING = 32768
    ENVELOPE_LOST = 65536


MEANINGS = {
    Status.BAD_INPUT: "An input was NaN, infinite or absurd; its last good value was used.",
    Status.BAD_SAMPLE: "A sample was infinite or absurd; it was treated as missing.",
    Status.TOO_MANY_MISSED: "Samples strayed further from their schedule than is certified.",
    Status.OUT_OF_RANGE: "The estimate or an input is outside its range.",
    Status.LARGE_INNOVATION: "A sample is further from its prediction than the certificate allows.",
    Status.RESET: "The estimate overflowed or was stuck on a bound, and started again.",
    Status.INFEASIBLE: "The samples contradict the constraints; this is the best compromise.",
    Status.SUPERVISED: "The certified observer overruled part of the estimate.",
    Status.WEIGHTS_REFUSED: "The saved weights are damaged or another design's; nothing changed.",
    Status.LEFT_OUT: "A sample was beyond its gate, or frozen, and was not used.",
    Status.INCONSISTENT: "A sensor's innovations stay over twice their predicted size.",
    Status.FROZEN: "A noisy sensor keeps repeating one value.",
    Status.SATURATED: "A sample was at or beyond an end of its range, and was not used.",
    Status.IMPRECISE: "A sample is so large that rounding it exceeds its noise.",
    Status.TOO_STIFF: "The model moves too fast here for its sub-steps.",
    Status.BEYOND_TRAINING: "A learned term was held at the edge of what its training saw.",
    Status.ENVELOPE_LOST: "The envelope bounds nothing any more, until init is called again.",
}
