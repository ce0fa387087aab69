"""The network as a controller: its program, and how far that program rounds."""

from functools import reduce
from operator import and_

import numpy as np

from rtobs.base.errors import InputError, counted
from rtobs.base.floats import Floats
from rtobs.codegen import ops
from rtobs.codegen.arrays import Array
from rtobs.codegen.derivatives import jacobian
from rtobs.codegen.expr import Exprs, as_exprs
from rtobs.codegen.graph import substitute
from rtobs.codegen.program import Label, Program
from rtobs.frame.status import Status
from rtobs.keep_close.loop import ClosedLoop
from rtobs.keep_close.system import Obstacle
from rtobs.networks.bounds import enclose_network, network_rounding
from rtobs.networks.network import Network
from rtobs.proofs.affine import Affine, enclose_affine
from rtobs.proofs.enclosure import value_range
from rtobs.proofs.intervals import Interval
from rtobs.proofs.rounding import SLACK, product_error

_FLAGS = {
    Status.BAD_INPUT: "An input was NaN, infinite or absurd; the last command was repeated.",
    Status.OUT_OF_RANGE: "A state, reference or signal is outside the certified range.",
}
_ABSURD = 1e18


class Controller:
    """u = network(inputs). Its residual is that less the ideal law, over `loop.domain`."""

    def __init__(self, loop: ClosedLoop, network: Network) -> None:
        self.loop, self.network = loop, network
        if (network.input_size, len(network.output)) != (len(loop.inputs), len(loop.u)):
            raise InputError(
                f"controller: the network maps {counted(network.input_size, 'input')} to"
                f" {len(network.output)}, but the spec needs ({', '.join(map(str, loop.inputs))})"
                f" mapped to ({', '.join(map(str, loop.u))}). Check controller.inputs and [ideal]."
            )
        pairs = zip(network.matrices, network.rounded(loop.precision).matrices, strict=True)
        if not all(np.array_equal(*pair) for pair in pairs):
            raise InputError(f"controller: the weights are not {loop.precision.name} numbers.")

    def forms(self, low: Floats, high: Floats, slopes: bool) -> tuple[Affine, Affine, Affine]:
        """Over cells: the points, the residual, and its Jacobian as (column, cell, row)."""
        loop, points = self.loop, Affine.of_boxes(low, high)
        directions = loop.input_map.T[: None if slopes else 0]
        network = enclose_network(self.network, points.mapped(loop.input_map), directions)
        values = {node: points[:, k] for k, node in enumerate(loop.domain)}
        columns = [loop.law, *jacobian(loop.law, loop.domain).T[: len(directions)]]
        parts = iter(enclose_affine(np.concatenate(columns), values))
        law = Affine.stacked((Affine.stacked((next(parts) for _ in c), -1) for c in columns), -3)
        return points, network.value[0, :, :] - law[0, :, :], network.slopes - law[1:, :, :]

    def residual_at_rest(self) -> Interval:
        origin = np.zeros((1, len(self.loop.domain)))
        return self.forms(origin, origin, slopes=False)[1][0, :].range

    def offset(self) -> Floats:
        """A bound on the residual at rest, as the certificate counts it.

        A trimmed controller in continuous time is taken with its offset removed exactly, where
        the firmware keeps what rounding left of it. More than that may not be waved away.
        """
        loop, rest = self.loop, self.residual_at_rest()
        if loop.spec.controller.hold or not loop.spec.controller.is_trimmed:
            return np.asarray(rest.magnitude)
        bias = abs(self.network.output[:, -1]) * self.network.biased
        scale = bias + [value_range(law, loop.box).magnitude for law in loop.law]
        allowed = 2 * loop.precision.roundoff * scale + loop.precision.smallest_normal
        if not (np.maximum(rest.low, -rest.high) <= allowed).all():
            raise Obstacle(
                f"controller.trim: the network is {rest.magnitude.max():.3g} from the ideal law at"
                " rest, so it is not trimmed. Run `rtobs keep-close` again."
            )
        return np.zeros(len(loop.u))

    def rounding(self) -> Floats:
        """How far the program's command is from the network's, anywhere in the ranges."""
        loop = self.loop
        weights, sizes = loop.weights(loop.inputs), loop.bounds([*loop.x, *loop.r]).magnitude
        if not sizes.max() < _ABSURD / 2:
            raise Obstacle(
                f"controller.hold: the firmware rejects inputs of {_ABSURD:g}, so ranges must stay"
                " below half of that. Use larger units."
            )
        errors = product_error(
            weights, sizes, SLACK * loop.precision.roundoff * sizes, loop.precision
        )
        reach = loop.bounds(loop.inputs).magnitude
        return network_rounding(self.network, reach, errors, loop.precision)

    def record(self, program: Program, x: Exprs, r: Exprs) -> Exprs:
        return self.network.record(program, self._at(self.loop.inputs, x, r))

    def program(self) -> Program:
        loop, spec = self.loop, self.loop.spec
        program = Program(spec.name, loop.precision)
        name = program.name
        program.doc = (
            f"Network controller for {spec.name}.\n\n"
            f"    {name}_state s;\n    {name}_init(&s);\n"
            f"    every {spec.dt:g} s:  status = {name}_step(&s, x, r, u);\n\n"
            "x are the states, r the references and u the commands."
        )
        program.labels["x"] = [Label(key, state.unit) for key, state in spec.states.items()]
        program.labels["r"] = [Label(key, entry.unit) for key, entry in spec.references.items()]
        program.labels["u"] = [Label(key) for key in spec.ideal]
        program.flags = {int(flag): Label(str(flag.name), text) for flag, text in _FLAGS.items()}
        held = program.state("held_u", len(loop.u), doc="The last command.", labels="u")
        watched = as_exprs([*loop.ranged, *loop.r])

        def step(x: Array, r: Array, u: Array) -> None:
            values = zip(watched, self._at(watched, x.read(), r.read()), strict=True)
            inside = [(v >= loop.box[s].low) & (v <= loop.box[s].high) for s, v in values]
            usable = reduce(and_, (abs(value) < _ABSURD for value in (*x.read(), *r.read())))
            with program.when(usable):
                program.note("Flag a state or a reference that is outside its range.")
                program.flag(ops.select(reduce(and_, inside), 0, int(Status.OUT_OF_RANGE)))
                program.note("Work out the command.")
                held.write(self.record(program, x.read(), r.read()))
            with program.otherwise():
                program.note("An argument is not usable, so the last command stands.")
                program.flag(int(Status.BAD_INPUT))
            program.note("Write the command.")
            u.write(held.read())

        doc = "Until the first good step, the command is the ideal law's at rest."
        program.function(
            "init", lambda: held.write(loop.resting_command), doc=doc, returns_status=False
        )
        sizes = {"x": len(loop.x), "r": len(loop.r)}
        doc = "The command for these states and references."
        program.function("step", step, sizes, {"u": len(loop.u)}, doc=doc)
        return program

    def _at(self, nodes: Exprs, x: Exprs, r: Exprs) -> Exprs:
        values = dict(zip((*self.loop.x, *self.loop.r), (*x, *r), strict=True))
        return substitute(self.loop.expanded(nodes), values)
