"""The spec's [networks]: terms of the equations that are learned from logs, or loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from rtobs.base.errors import InputError, counted
from rtobs.base.records import Range, Record, located
from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.networks.activations import ActivationName
from rtobs.networks.importing import network_named
from rtobs.networks.network import Network, Widths

MOST_ARGUMENTS = 64


class NetworkTerm(Record):
    outputs: Annotated[int, Field(strict=True, ge=1, le=MOST_ARGUMENTS)] | None = None
    hidden: Widths | None = None
    activation: ActivationName | None = None
    file: str | None = None
    weights: Network | None = None
    """In the arguments' own units. The term is zero until it has been learned or loaded."""
    limits: list[Range] | None = None
    """Each argument is held within its own."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if self.file and self.hidden:
            raise ValueError("a network from a file has its own layers; remove hidden")
        if self.weights and self.outputs not in (None, len(self.weights.output)):
            raise ValueError(f"outputs: the network has {len(self.weights.output)}")
        if self.weights and self.limits and len(self.limits) != self.weights.input_size:
            raise ValueError(f"limits: give one for each of its {self.weights.input_size} inputs")
        return self


def loaded_terms(terms: Mapping[str, NetworkTerm], spec: Path | None) -> dict[str, NetworkTerm]:
    """With their files' weights, so that a design never needs the files again."""
    result = dict(terms)
    for name, term in terms.items():
        if term.file and not term.weights:
            with located(spec), located(f"networks.{name}"):
                weights = network_named(term.file, spec, term.activation)
                result[name] = NetworkTerm.parse({**dict(term), "weights": weights})
    return result


class TermCalls:
    """Builds the calls of one term, and keeps the `arguments` of each."""

    def __init__(self, name: str, settings: NetworkTerm) -> None:
        self.name, self.settings, self.arguments = name, settings, list[Exprs]()
        if settings.weights:
            from rtobs.networks.term import NetworkRoutine  # Its enclosures import slowly.

            self._term = NetworkRoutine(name, settings.weights, settings.limits)

    def __call__(self, *given: Expr | Exprs) -> Expr | Exprs:
        """A vector counts as its entries."""
        arguments = as_exprs(np.concatenate([as_exprs(part).ravel() for part in given]))
        weights = self.settings.weights
        needed = weights.input_size if weights else len((self.arguments or [arguments])[0])
        if len(arguments) != needed:
            raise InputError(
                f"{self.name} takes {counted(needed, 'number')}, not {len(arguments)}."
            )
        self.arguments.append(arguments)
        results = (
            self._term.held(*arguments)
            if weights
            else as_exprs([0.0] * (self.settings.outputs or 1))
        )
        return results if len(results) > 1 else results[0]
