"""Whether innovations look as a right model's should: white, and of the size it predicts."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from rtobs.base.floats import Floats

LAGS = 20
SIGNIFICANCE = 0.01
CONSISTENT_WITHIN = 1.25
WILD_MEDIANS = 15  # Ten standard deviations of a Gaussian.


@dataclass(frozen=True)
class Residuals:
    samples: int
    rms: float
    autocorrelation: list[float]
    """At lags 1, 2, ..., counted in the sensor's own samples."""
    whiteness: float
    """The p-value of the Ljung-Box test."""
    outliers: float
    """The share of samples that are wildly larger than the median one."""
    size_ratio: float | None
    """Their RMS over the predicted one, where there is a prediction."""

    @classmethod
    def of(cls, innovation: Floats, size_ratio: float | None = None) -> "Residuals":
        """From one sensor's samples, with none missing. A bias counts as correlation."""
        count = len(innovation)
        power, lags = float(innovation @ innovation), np.arange(1, min(LAGS, count // 2) + 1)
        correlation = np.array([innovation[k:] @ innovation[:-k] for k in lags]) / (power or 1.0)
        statistic = count * (count + 2) * (correlation**2 / (count - lags)).sum()
        return cls(
            count,
            float(np.sqrt(np.mean(innovation**2))),
            correlation.tolist(),
            float(chdtrc(max(len(lags), 1), statistic)),
            float(np.mean(abs(innovation) > WILD_MEDIANS * (np.median(abs(innovation)) or np.inf))),
            size_ratio,
        )

    @property
    def is_white(self) -> bool:
        return self.whiteness > SIGNIFICANCE

    @property
    def is_misfit(self) -> bool:
        """Correlated by enough to matter, and not merely detectably."""
        return not self.is_white and max(map(abs, self.autocorrelation)) > 0.1

    @property
    def is_consistent(self) -> bool | None:
        if self.size_ratio is None:
            return None
        margin = max(CONSISTENT_WITHIN, 1 + 3 / (2 * self.samples) ** 0.5)
        return 1 / margin <= self.size_ratio <= margin
