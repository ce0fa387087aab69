"""Certificates for a linear system in a loop with a network."""

import numpy as np

from rtobs.base.records import Numbers, Record
from rtobs.certificates.loop import LinearLoop
from rtobs.networks.network import Network
from rtobs.proofs.dissipation import StepProof
from rtobs.proofs.exact import Exact, is_positive_definite
from rtobs.proofs.lyapunov import find_cycle, growths_to_try


class Contraction(Record):
    """V = x' matrix x obeys V+ <= proof.growth V + proof.supply, with a growth below 1."""

    matrix: Numbers
    proof: StepProof

    def holds(self, loop: LinearLoop, network: Network) -> bool:
        """Exactly."""
        matrix, n = self.matrix, len(loop.disturbance)
        return (
            matrix.shape == (n, n)
            and 0 < self.proof.growth < 1
            and np.array_equal(matrix, matrix.T)
            and is_positive_definite(Exact(matrix))
            and self.proof.holds(loop.closed(network, Exact).step, matrix, matrix)
        )


def find_contraction(loop: LinearLoop, network: Network, tight: bool = True) -> Contraction | None:
    """One that has passed the exact check. If not `tight`, any rate and bounds will do."""
    steps = [loop.closed(network).step]
    for growth in growths_to_try(steps)[0 if tight else -1 :]:
        if found := find_cycle(steps, growth, tight):
            contraction = Contraction(matrix=found[0][0], proof=found[1][0])
            if contraction.holds(loop, network):
                return contraction
    return None
