"""The report's page. It has no script, and loads nothing."""

import importlib.resources
from collections.abc import Sequence

import jinja2

from grpo_jax.reporting import figures, tables
from grpo_jax.reporting.comparison import Row, Variant, differing_settings
from grpo_jax.types import Group, Task, Trajectory

_MOST_CHARACTERS = 2000  # Of one message.


def render(
    variants: Sequence[Variant], baseline: Variant, rows: Sequence[Row], gaps: Sequence[str]
) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cut"] = _cut
    source = (importlib.resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    page = environment.from_string(source).render(
        variants=variants,
        baseline=baseline,
        gaps=gaps,
        headings=tables.HEADINGS,
        rows=[(tables.cells(row), _is_clear(row)) for row in rows],
        settings=differing_settings(variants),
        curves=figures.learning_curves(variants),
        trade_off=figures.reuse_trade_off(variants),
        attempts=_attempts,
    )
    return page.encode(errors="replace").decode()  # A model can write half a character.


def _is_clear(row: Row) -> bool:
    return row.difference is not None and not row.difference.low <= 0 <= row.difference.high


def _attempts(group: Group) -> list[tuple[Task, list[Trajectory]]]:
    """For each task, best first."""
    by_task = zip(group.tasks, zip(*group.chains, strict=True), strict=True)
    return [(task, sorted(found, key=lambda t: -(t.reward or 0))) for task, found in by_task]


def _cut(text: str) -> str:
    rest = len(text) - _MOST_CHARACTERS
    return f"{text[:_MOST_CHARACTERS]} [and {rest} more characters]" if rest > 0 else text
