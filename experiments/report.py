"""Writes one HTML page about runs, and its comparisons as CSV and Markdown beside it.

grpo-jax report runs/objectives [runs/other ...] [--out=report.html] [--baseline=VARIANT]

Each argument is a run, or a folder with runs in it.
"""

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.types import InputError

MAX_WORDS = None  # Any number of positional arguments.

_OUT = flags.DEFINE_string("out", "report.html", "The page.")
_BASELINE = flags.DEFINE_string("baseline", None, "The variant to compare with; else the first.")


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Writes the report, and prints its table."""
    if not words or overrides:
        raise InputError("Give the folders of one or more runs, and no config.")
    from grpo_jax.runs.report import report  # Late, so that --help need not wait for it.

    page = report(words, _OUT.value, baseline=_BASELINE.value)
    print(page.with_suffix(".md").read_text(encoding="utf-8"))
    print(f"The page is {page}.")


if __name__ == "__main__":
    launch(main)
