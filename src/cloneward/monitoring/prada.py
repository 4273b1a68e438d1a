"""PRADA (Juuti et al., 2019): the distances between an honest client's images should look normal."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cloneward.defenses.common.features import reduce
from cloneward_runtime.shape import ImageShape

MOST_QUERIES = 5000
"""The Shapiro-Wilk coefficients are not known to hold for more."""
_THRESHOLD = 0.9
_EVERY, _FEWEST_IN_CLASS, _FEWEST = 10, 10, 100
_NEXT_TO_LAST = 0.042981, -0.293762, -1.752461, 5.682633, -3.582633
_LAST = 0.221157, -0.147981, -2.07119, 4.434685, -2.706056


@dataclass
class Prada:
    """PRADA's test of one client, with the images and the distances that it has kept."""

    queries: int = 0
    alarm_after: int | None = None
    kept: dict[int, Tensor] = field(default_factory=dict)
    """By class: the growing set. Below are its threshold, the distances that it admitted, and all."""
    thresholds: dict[int, float] = field(default_factory=dict)
    admitted: dict[int, list[float]] = field(default_factory=dict)
    distances: dict[int, list[float]] = field(default_factory=dict)

    def observe(self, images: Tensor, labels: Tensor) -> None:
        """Large images are averaged down to 40 pixels a side, or their sets would not fit in memory."""
        if self.alarm_after is not None or self.queries >= MOST_QUERIES:
            return
        points = reduce(images, ImageShape(*images.shape[1:])).flatten(1).cpu()
        for point, label in zip(points[: MOST_QUERIES - self.queries], labels.tolist(), strict=False):
            self._add(point[None].clone(), label)
            self.queries += 1
            if self.queries % _EVERY == 0 and self._looks_abnormal():
                self.alarm_after = self.queries
                return

    def _add(self, point: Tensor, label: int) -> None:
        if label not in self.kept:
            self.kept[label], self.thresholds[label] = point, 0.0
            self.admitted[label], self.distances[label] = [], []
            return
        distance = float((self.kept[label] - point).norm(dim=1).min())
        self.distances[label].append(distance)
        if distance > self.thresholds[label]:
            self.kept[label] = torch.cat([self.kept[label], point])
            self.admitted[label].append(distance)
            spread, mean = torch.std_mean(torch.tensor(self.admitted[label]), correction=0)
            self.thresholds[label] = max(self.thresholds[label], float(mean - spread))

    def _looks_abnormal(self) -> bool:
        large = (listed for listed in self.distances.values() if len(listed) >= _FEWEST_IN_CLASS)
        pooled = [distance for listed in large for distance in listed]
        if len(pooled) <= _FEWEST:
            return False
        values = torch.tensor(pooled, dtype=torch.float64)
        values = values[(values - values.mean()).abs() <= 3 * values.std()]
        return len(values) > _FEWEST and shapiro_wilk(values) < _THRESHOLD


def shapiro_wilk(values: Tensor) -> float:
    """Return Shapiro and Wilk's W, with Royston's (1992) coefficients. It is 0 if all values are equal."""
    count = len(values)
    scores = torch.special.ndtri((torch.arange(1, count + 1, dtype=torch.float64) - 0.375) / (count + 0.25))
    powers = count ** (-0.5 * torch.arange(1, 6, dtype=torch.float64))
    corrections = powers.new_tensor([_NEXT_TO_LAST, _LAST])
    ends, middle = scores[-2:] / scores.norm() + corrections @ powers, scores[2:-2]
    weights = torch.cat([-ends.flip(0), middle / middle.norm() * (1 - 2 * ends @ ends).sqrt(), ends])
    centred = values.sort().values - values.mean()
    return float((weights @ centred) ** 2 / (centred @ centred).clamp_min(1e-300))
