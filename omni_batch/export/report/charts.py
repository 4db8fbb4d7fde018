"""Numbers to the coordinates that the page's charts draw, as shares of the plot's width and height."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from omni_batch.tasks import unit

MAX_BARS = 32
MAX_STEPS = 60
_TICKS_S = (0.1, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600, 1200, 3600, 7200, 21_600, 43_200, 86_400)


class Bar(NamedTuple):
    left: float
    width: float
    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    ticks: list[tuple[float, str]]
    peak: float
    note: str


def histogram(values: np.ndarray) -> Chart:
    """Of whole numbers, in bins of equal, whole width."""
    low, high = int(values.min()), int(values.max())
    step = -(-(high - low + 1) // MAX_BARS)
    # A narrow range gets empty bins around it, or one value would fill the plot.
    spare = max(MAX_BARS // 2 - (high - low + 1), 0)
    start = max(low - spare // 2, 0)
    counts = np.bincount((values - start) // step, minlength=MAX_BARS // 2)
    peak, width = int(counts.max()), 1 / len(counts)

    def span(n: int) -> str:
        first = start + n * step
        return f"{first:,}" if step == 1 else f"{first:,} to {first + step - 1:,}"

    bars = [
        Bar(n * width, width, count / peak, f"{span(n)} tokens: {count:,}")
        for n, count in enumerate(counts.tolist())
        if count
    ]
    centre = 0.5 if step == 1 else 0
    ticks = [((n + centre) * width, f"{start + n * step:,}") for n in range(0, len(counts), len(counts) // 4)]
    median, tail = np.percentile(values, [50, 95], method="nearest")
    return Chart(bars, ticks, peak, f"median {median:,}, 95th percentile {tail:,}, longest {high:,}")


def throughput(times: Sequence[float], totals: Sequence[float], unit: str) -> Chart | None:
    """The rate of a running total. None if it never rises."""
    kept = np.unique(times, return_index=True)[1]
    # The last step is joined to the one before it, since a sliver of time gives a wild rate.
    kept = np.union1d(kept[:: -(-len(kept) // MAX_STEPS)][:-2], kept[[0, -1]])
    seconds = np.array(times)[kept]
    rates = np.diff(np.array(totals)[kept]) / np.diff(seconds)
    if not len(rates) or (peak := float(rates.max())) <= 0:
        return None
    end = seconds[-1]
    bars = [
        Bar(start / end, (stop - start) / end, rate / peak, f"{duration(stop)}: {rate:,.1f} {unit}")
        for start, stop, rate in zip(seconds[:-1], seconds[1:], rates, strict=True)
        if rate > 0
    ]
    step = next((step for step in _TICKS_S if end / step <= 5), end / 4)
    ticks = [(tick / end, duration(tick)) for tick in np.arange(0, end, step)]
    return Chart(bars, ticks, peak, "")


def projection(vectors: np.ndarray) -> tuple[np.ndarray, float]:
    """Directions on their first two principal components, in the unit square, and the variance kept."""
    units = unit(vectors)
    centred = units - units.mean(axis=0)
    gram = centred @ centred.T
    if gram.trace() < 1e-10:
        return np.full((len(vectors), 2), 0.5), 1.0
    variances, axes = np.linalg.eigh(gram)
    points = axes[:, :-3:-1] * np.sqrt(variances[:-3:-1].clip(0))
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    return 0.5 + points / np.ptp(points, axis=0).max(), float(variances[-2:].sum() / gram.trace())


def duration(seconds: float) -> str:
    unit, name = (1, "s") if seconds < 60 else (60, "min") if seconds < 3600 else (3600, "h")
    return f"{round(seconds / unit, 1):g} {name}"
