"""Huber's loss: a sample pulls in proportion to its error, but no harder than a limit.

The limit is set when the sample is first used, from its innovation and that innovation's standard
deviation. The sensor's own would do too little wherever the prediction is the less precise.
"""

from rtobs.codegen import ops
from rtobs.codegen.expr import Expr
from rtobs.codegen.program import Program

# Innovations within this many thresholds count in full, so clean data loses next to nothing.
TRUSTED = 2.0


class PullLimits:
    def __init__(self, program: Program, sensors: int) -> None:
        doc = "Each sensor's run of outliers on one side, as a signed factor on its threshold."
        self.streaks = program.state("streaks", sensors, doc=doc)

    def reset(self) -> None:
        self.streaks.write(0.0)

    def decide(
        self, sensor: int, threshold: Expr, innovation: Expr, spread: Expr, noise: Expr
    ) -> Expr:
        """The largest slope of this sample's loss. `spread` and `noise` are the variances of the
        innovation and of the sensor.

        Outliers that keep to one side mean that it is the estimate that is wrong, so each doubles
        the threshold for the next. Without that, a filter that once loses track may never return.
        """
        streak, size, trusted = self.streaks[sensor], abs(innovation), TRUSTED * threshold
        factor = ops.select(streak * innovation > 0, abs(streak), 1.0)
        near = trusted * trusted / ops.maximum(size, trusted * ops.sqrt(noise))
        limit = ops.maximum(near, factor * threshold / ops.sqrt(spread))
        factor = ops.select(size > limit * spread, 2 * factor, factor)
        is_outlier = size > trusted * ops.sqrt(spread)
        self.streaks[sensor] = ops.select(
            is_outlier, ops.select(innovation > 0, factor, -factor), 0.0
        )
        return limit
