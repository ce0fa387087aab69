"""The keys of [estimator] for `ekf` and `mhe`."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from rtobs.base.records import Record
from rtobs.estimators.kalman.weights import Span
from rtobs.networks.activations import ActivationName
from rtobs.networks.network import MOST_LAYERS

LONGEST_HORIZON = 1000
Horizon = Annotated[int, Field(strict=True, ge=1, le=LONGEST_HORIZON)]
Iterations = Annotated[int, Field(strict=True, ge=1, le=100)]
Discount = Annotated[float, Field(strict=True, gt=0, le=1)]
_Width = Annotated[int, Field(strict=True, ge=1, le=64)]


class FilterSettings(Record):
    certify: StrictBool = False
    weights: Literal["fixed", "residual", "mlp"] = "fixed"
    hidden: Annotated[list[_Width], Field(min_length=1, max_length=MOST_LAYERS)] = [8]
    activation: ActivationName = "tanh"
    features: Annotated[list[str], Field(min_length=1)] | None = None
    weight_span: Span = 30.0
    covariance: Literal["auto", "factored"] = "auto"
    jacobian: Literal["auto", "exact"] = "auto"

    @model_validator(mode="after")
    def _network_is_used(self) -> Self:
        unused = self.model_fields_set & {"hidden", "activation", "features", "weight_span"}
        if unused and self.weights == "fixed":
            raise ValueError(f'{min(unused)} is for learned weights; add weights = "residual"')
        return self


class EkfSettings(FilterSettings):
    late_samples: Literal["auto", "replay", "behind"] = "auto"
    truncate: StrictBool = True
    underweight: StrictBool = True
    envelope: StrictBool = False


class MheSettings(FilterSettings):
    horizon: Horizon = 10
    iterations: Iterations | None = None
    discount: Discount | None = None
