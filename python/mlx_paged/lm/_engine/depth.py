"""How many tokens to draft, from the measured cost of steps and the chance of acceptance."""

import collections
import statistics
from collections.abc import Sequence

# A step's time is trusted for so many steps. Contexts grow, and other programs come and go.
_FRESH_STEPS = 512
# The first step of a shape may compile a kernel, so a cost is the median of a few.
_LEAST_TIMES, _MOST_TIMES = 3, 5
# After so many steps with drafts and no fresh time of a plain step, some plain ones are timed.
_BLIND_STEPS = 16

# Until measured, drafts are thought cheap, as on a GPU that is bound by memory. So they are tried.
_GUESSED_OVERHEAD, _GUESSED_COST_PER_DRAFT = 0.1, 0.05

# Smaller gains are within the noise of the times.
_LEAST_GAIN = 1.03


class Acceptance:
    """The chance that a draft is right, given that those before it were. Recent ones count most."""

    _PRIOR_WEIGHT, _DECAY = 2, 0.9

    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self._tries = prior, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * self._PRIOR_WEIGHT) / (self._tries + self._PRIOR_WEIGHT)

    def record(self, hits: int, tries: int, decay: float = _DECAY) -> None:
        self._hits, self._tries = self._hits * decay + hits, self._tries * decay + tries


class Depth:
    def __init__(self) -> None:
        # By size of batch and then by depth: the step at which each time was taken, and the time.
        self._times: dict[int, dict[int, collections.deque[tuple[int, float]]]] = {}
        self._steps = self._blind_steps = 0

    def record(self, rows: int, depth: int, seconds: float) -> None:
        self._steps += 1
        by_depth = self._times.setdefault(rows.bit_length(), {})
        times = by_depth.setdefault(depth, collections.deque(maxlen=_MOST_TIMES))
        times.append((self._steps, seconds))
        self._blind_steps = 0 if 0 in self._costs(rows) else self._blind_steps + (depth > 0)

    def choose(self, rows: int, offers: Sequence[tuple[float, int]]) -> int:
        """`offers` has, for each row that can draft, its chance of acceptance and its limit."""
        if not offers or self._blind_steps >= _BLIND_STEPS:
            return 0
        costs = self._costs(rows)
        plain = costs.pop(0, None)
        ratios = {depth: cost / plain for depth, cost in costs.items()} if plain else {}
        best, best_speed, tokens = 0, rows * _LEAST_GAIN, float(rows)
        for depth in range(1, max(most for _, most in offers) + 1):
            tokens += sum(chance**depth for chance, most in offers if most >= depth)
            if (speed := tokens / _cost_ratio(depth, ratios)) > best_speed:
                best, best_speed = depth, speed
        return best

    def _costs(self, rows: int) -> dict[int, float]:
        costs = {}
        for depth, times in self._times.get(rows.bit_length(), {}).items():
            fresh = [seconds for step, seconds in times if step > self._steps - _FRESH_STEPS]
            if len(fresh) >= _LEAST_TIMES:
                costs[depth] = statistics.median(fresh)
        return costs


def _cost_ratio(depth: int, ratios: dict[int, float]) -> float:
    """A step's time over one without drafts. An untimed depth is scaled from the nearest timed."""
    if not ratios:
        return 1 + _GUESSED_OVERHEAD + _GUESSED_COST_PER_DRAFT * depth
    nearest = min(ratios, key=lambda timed: abs(timed - depth))
    return 1 + max(ratios[nearest] - 1, 0) * depth / nearest
