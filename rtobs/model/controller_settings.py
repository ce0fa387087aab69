"""The spec's [controller] table."""

from typing import Literal, Self

from pydantic import model_validator

from rtobs.base.records import Number, Positive, Record
from rtobs.model.language import Formula, Name
from rtobs.networks.activations import ActivationName
from rtobs.networks.network import Network, Widths

_KEYS = {
    None: ("law",),
    "rejecting": ("gains", "limits", "rho"),
    "network": ("hidden", "activation", "network", "tolerances"),
}


class ControllerSettings(Record):
    kind: Literal["network", "rejecting"] | None = None
    """These two are generated with the observer. Without one, `law` is only simulated."""
    law: dict[Name, Formula] = {}
    """Inputs as expressions of the estimated states."""

    gains: list[Number] | None = None
    limits: list[Positive] | None = None
    rho: Positive | None = None

    hidden: Widths | None = None
    activation: ActivationName | None = None
    network: str | Network | None = None
    tolerances: dict[Name, Positive] | None = None
    """Sizes of states and inputs that cost alike."""

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        for kind, keys in _KEYS.items():
            for key in keys:
                if getattr(self, key) and kind != self.kind:
                    remedy = f'set kind = "{kind}"' if kind else "remove kind"
                    raise ValueError(f"{key} is for another kind of controller; {remedy}")
        if self.kind == "rejecting" and not (self.gains and self.limits):
            raise ValueError('kind = "rejecting" needs gains and limits')
        return self
