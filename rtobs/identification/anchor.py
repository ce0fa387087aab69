"""Between sparse samples, hold the estimate to the latest one while replay moves the network."""

from rtobs.codegen import ops
from rtobs.codegen.expr import Exprs
from rtobs.codegen.program import Program
from rtobs.identification.network import OnlineNetwork

FADING_INTERVALS = 8


class Anchor:
    """`offset` undoes what replay has changed at the latest sample. It fades if no other comes."""

    def __init__(self, program: Program, network: OnlineNetwork, interval: int) -> None:
        self.network, values = network, len(network.law.values)
        self._fading = 1 - 1 / (FADING_INTERVALS * interval)
        doc = "The latest sample's scaled arguments."
        self._point = program.state("anchor_x", len(network.law.arguments), doc=doc)
        self._values = program.state("anchor_y", values, doc="The network's values just after it.")
        self._strength = program.state("anchor_strength")
        self.offset = program.state("anchor_offset", values)

    def hold(self, point: Exprs | float, values: Exprs | float, strength: float = 1.0) -> None:
        self._point.write(point)
        self._values.write(values)
        self._strength.set(strength)
        self.offset.write(0.0)

    def release(self) -> None:
        self.hold(0.0, 0.0, 0.0)

    def follow(self) -> None:
        """Call once a step, after replay."""
        strength = self._strength.get()
        self._strength.set(ops.select(strength > 1e-6, self._fading * strength, 0.0))
        moved = self._values.read() - self.network.at(self._point.read()).values
        self.offset.write(moved * strength)
