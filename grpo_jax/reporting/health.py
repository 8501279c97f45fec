"""Notices when a run has stopped learning, and says what to try."""

import collections
import math
import statistics
from collections.abc import Mapping

from grpo_jax.types import InputError

_WATCHED = ("tied_groups", "success", "judge/failure_rate", "skipped_updates")
_ADVICE_ON_JUDGES = "Check the judge's address, key and context length, or try a stronger judge."
_NEARLY_ALL = 0.9
_MANY = 0.5
# A trouble has ended once its level is this far below the alarm, so hovering there warns once.
_RECOVERY = 0.2


class Health:
    """Judges each metric by its mean over the last `window` steps that reported it."""

    def __init__(self, window: int = 10) -> None:
        if window < 1:
            raise InputError(f"The health window must be at least 1 step, not {window}.")
        self._window = window
        self._recent: dict[str, collections.deque[float]] = {
            name: collections.deque(maxlen=window) for name in _WATCHED
        }
        self._ongoing: set[str] = set()

    def observe(self, metrics: Mapping[str, float]) -> list[str]:
        """Takes one step's metrics, and returns a warning for each trouble that has just begun."""
        for name, recent in self._recent.items():
            if math.isfinite(metrics.get(name, math.nan)):
                recent.append(metrics[name])
        lately = f"In the last {self._window} steps"
        warnings = []
        if self._begins("tied_groups", _NEARLY_ALL):
            warnings.append(
                f"{lately}, {self._level('tied_groups'):.0%} of groups had tied rewards, which "
                f"give no gradient. {self._advice_on_ties()}"
            )
        if self._begins("judge/failure_rate", _MANY):
            warnings.append(
                f"{lately}, {self._level('judge/failure_rate'):.0%} of judgements failed. "
                + _ADVICE_ON_JUDGES
            )
        elif list(self._recent["judge/failure_rate"]) == [1]:  # No need to wait for a full window.
            self._ongoing.add("judge/failure_rate")
            warnings.append(f"Every judgement of the first step failed. {_ADVICE_ON_JUDGES}")
        if self._begins("skipped_updates", _MANY):
            warnings.append(
                f"{lately}, {sum(self._recent['skipped_updates']):.0f} updates were skipped "
                "because they were not finite. Try a lower learning rate, or float32."
            )
        return warnings

    def _level(self, name: str) -> float:
        recent = self._recent[name]
        return statistics.fmean(recent) if len(recent) == self._window else 0.0

    def _begins(self, name: str, alarm: float) -> bool:
        if len(self._recent[name]) == self._window and self._level(name) < alarm - _RECOVERY:
            self._ongoing.discard(name)
        begins = self._level(name) >= alarm and name not in self._ongoing
        if begins:
            self._ongoing.add(name)
        return begins

    def _advice_on_ties(self) -> str:
        explore = "Try a higher temperature, larger groups or a lower learning rate."
        if not self._recent["success"]:
            return f"Read the trajectories to see whether the tasks are solved. {explore}"
        success = statistics.fmean(self._recent["success"])
        if success >= _NEARLY_ALL:
            return f"The tasks are solved ({success:.0%} success): stop, or add harder ones."
        return (
            f"Success is only {success:.0%}, so learning has stalled. {explore} A longer warm "
            "start, easier tasks or part credit may help too."
        )
