"""Notices when the traffic is no longer what the policy was calibrated on."""

import math

_ALARM = math.log(100_000)  # A likelihood ratio: about one false alarm in as many observations.
_WORSE_ODDS = 4
_LEAST_RISK = 0.01
_MEMORY = 300  # Queries, over which the familiar share is averaged.


class Drift:
    """Two CUSUM tests, each for the odds of a bad event having risen fourfold."""

    def __init__(self) -> None:
        self._errors = self._strangers = 0.0
        self._queries, self._strange_share = 0, 0.0

    @property
    def alarm(self) -> bool:
        return max(self._errors, self._strangers) > _ALARM

    def observe_outcome(self, chance: float, right: bool) -> None:
        """Proposals that fail more often than predicted: the model or the tools have changed."""
        self._errors = _accumulate(self._errors, 1 - chance, not right)

    def observe_query(self, is_familiar: bool) -> None:
        """More queries that memory is unsure of. It needs no labels, so it is quick."""
        if self._queries >= _MEMORY:
            self._strangers = _accumulate(self._strangers, self._strange_share, not is_familiar)
        self._queries += 1
        self._strange_share += (1 - is_familiar - self._strange_share) / min(self._queries, _MEMORY)


def _accumulate(total: float, risk: float, happened: bool) -> float:
    if total > _ALARM:  # It stands until it is answered.
        return total
    ratio = _WORSE_ODDS**happened / (1 + (_WORSE_ODDS - 1) * max(risk, _LEAST_RISK))
    return max(0.0, total + math.log(ratio))
