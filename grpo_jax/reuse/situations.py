"""The tool results after which a move was made, and whether fresh ones are like them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from grpo_jax.reuse.fields import Place, read_fields, shape_of
from grpo_jax.reuse.steps import Result
from grpo_jax.reuse.templates import NUMBER

_VARIED = 5  # Distinct values, from which a field may be taken not to matter to a move.
_NOVELTY = 0.1  # The least share of values seen once, in a field where a new one is no surprise.

_Field = tuple[int, str]  # A result's index, and a label.


def _fields(results: Sequence[Result]) -> Iterator[tuple[_Field, tuple[str, ...]]]:
    for index, result in enumerate(results):
        for label, rows in read_fields(result.text).items():
            yield (index, label), tuple(rows)


class _Values:
    def __init__(self) -> None:
        self.counts = Counter[tuple[str, ...]]()
        self.lengths: set[int] = set()
        self.total = self.singles = 0
        self.numbers: tuple[float, ...] = ()  # The least and the greatest.

    def add(self, rows: tuple[str, ...]) -> None:
        self.counts[rows] += 1
        self.total += 1
        self.singles += {1: 1, 2: -1}.get(self.counts[rows], 0)
        self.lengths.add(len(rows))
        if numbers := [*self.numbers, *_numbers(rows)]:
            self.numbers = min(numbers), max(numbers)

    def expects(self, rows: tuple[str, ...], is_quoted: bool) -> bool:
        if rows in self.counts or (is_quoted and self.total < _VARIED):
            return True
        if len(self.counts) < _VARIED or self.singles < _NOVELTY * self.total:
            return False
        # "Low on stock" may rest on a threshold, so a number must lie among those seen.
        return not self.numbers or all(
            self.numbers[0] <= number <= self.numbers[1] for number in _numbers(rows)
        )


def _numbers(rows: Sequence[str]) -> list[float]:
    return [float(row) for row in rows if NUMBER.fullmatch(row)]


class Situations:
    def __init__(self) -> None:
        self._shapes: set[Any] = set()
        self._values: dict[_Field, _Values] = defaultdict(_Values)

    def add(self, results: Sequence[Result]) -> None:
        self._shapes.add(shape_of(results))
        for field, rows in _fields(results):
            self._values[field].add(rows)

    def surprises(
        self, results: Sequence[Result], quoted: Collection[Place], asked: Collection[str]
    ) -> int | None:
        """How many fields hold something that the move was never made after.

        None if the results have another shape, or a list that the move quotes has another length.
        A field that only echoes a value in `asked` is no surprise.
        """
        if shape_of(results) not in self._shapes:
            return None
        quoted_fields = {(place.result, place.label) for place in quoted}
        count = 0
        for field, rows in _fields(results):
            seen, is_quoted = self._values[field], field in quoted_fields
            if is_quoted and len(rows) not in seen.lengths:
                return None
            is_echo = all(row.casefold() in asked for row in rows)
            count += not (is_echo or seen.expects(rows, is_quoted))
        return count
