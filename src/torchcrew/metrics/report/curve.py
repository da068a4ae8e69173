"""Thin a series to as many points as a plot can show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchcrew.metrics.pooling import Array, Groups
from torchcrew.metrics.run import Series

_LARGEST = 1e300  # Plotting libraries overflow when they lay out an axis that goes further.


@dataclass
class Curve:
    """The finite part of a series."""

    step: Array
    mean: Array
    low: Array
    high: Array
    span: int  # How many logged steps each point stands for.
    nonfinite: Array  # Steps.


def thin(series: Series, points: int) -> Curve:
    """Average neighbouring steps. The band keeps their extremes, so that a spike still shows."""
    finite = np.isfinite(series.mean)
    count = int(finite.sum())
    span = max(1, -(-count // points))
    buckets = Groups(np.arange(count) // span)
    mean, low, high = (
        np.clip(values[finite], -_LARGEST, _LARGEST)
        for values in (series.mean, series.min, series.max)
    )
    nonfinite = series.step[~finite]
    return Curve(
        step=buckets.mean(series.step[finite].astype(float), np.ones(count)),
        mean=buckets.mean(mean, series.weight[finite]),
        low=buckets.min(low),
        high=buckets.max(high),
        span=span,
        nonfinite=nonfinite[:: max(1, len(nonfinite) // points)],
    )


def wants_log_scale(curves: Sequence[Curve]) -> bool:
    """Whether most of the values would lie flat on the floor of a linear axis."""
    means = np.concatenate([curve.mean for curve in curves])
    if not len(means) or means.min() < 1e-100 or means.max() > 1e100:
        return False
    return bool(means.max() > 20 * np.median(means))
