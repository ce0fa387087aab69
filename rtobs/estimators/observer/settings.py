"""The keys of [estimator] for kind = "neural"."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from rtobs.base.records import Count, Number, Positive, Record
from rtobs.model.language import Formula, Name
from rtobs.networks.activations import ACTIVATIONS, ActivationName
from rtobs.networks.network import Network, Widths

Form = Literal["filtered", "linear", "chain", "shared", "mismatched"]
MOST_BESIDE = 8


class Scheduled(Record):
    """An observer written out by hand, to be compared with."""

    kind: Literal["scheduled"]
    gains: dict[Name, list[Formula]]
    """Per state, and per second: its gain on each sensor, as a formula of the estimate."""
    values: dict[Name, Formula] = {}
    """States that are not observed, but computed from the others."""


class NeuralSettings(Record):
    form: Form = "filtered"
    hidden: Widths | None = None
    activation: ActivationName | None = None
    resonators: Annotated[Count, Field(le=8)] | None = None
    epsilon: Annotated[Positive, Field(ge=1e-6, le=1e6)] | None = None
    train: StrictBool = True
    resist_outliers: StrictBool = True
    start_up: StrictBool = True

    network: str | Network | Annotated[list[str | Network], Field(min_length=1)] | None = None
    output: Literal["rate", "step"] = "rate"
    multiples: list[Number] | None = None
    sectors: Literal["auto", "global", "local"] = "auto"

    beside: Annotated[dict[str, dict[str, Any]], Field(max_length=MOST_BESIDE)] = {}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        given, own = self.model_fields_set, self.network is not None
        untrained = (own or not self.train) and "is for networks that rtobs trains"
        conflicts = {
            "resist_outliers": untrained,
            "start_up": untrained,
            "hidden": own and "is set by your network",
            "train": (own or self.form == "filtered")
            and "is for the paper's forms, with no network",
            "resonators": (own or self.form != "filtered") and "is for the default form",
            "epsilon": self.form in ("filtered", "linear") and "is for the extended-state forms",
            "output": not own and "describes your own network",
            "multiples": not (own and self.form == "shared") and 'is for your own "shared" network',
        }
        for key, reason in conflicts.items():
            if reason and key in given:
                raise ValueError(f"{key} {reason}; remove it")
        if self.activation and not own and ACTIVATIONS[self.activation].at_zero:
            raise ValueError(f"activation {self.activation!r} is not 0 at 0; use tanh")
        return self
