"""Holds the benchmarks that `grpo-jax bench` runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from grpo_jax.types import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_figure(figure: "Figure", path: str) -> None:
    """Saves a figure and makes its folder. Raises `InputError` if the path cannot be written."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {path}: {error}.") from None
