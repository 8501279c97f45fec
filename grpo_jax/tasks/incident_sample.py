"""A made-up event log, with the columns and spellings of the UCI one."""

import csv
import random
from datetime import datetime, timedelta
from pathlib import Path

from grpo_jax.tasks.incident_log import COLUMNS

_INCIDENTS = 240
_STATES = ("New", "Active", "Awaiting User Info", "Active", "Resolved", "Closed")
_PRIORITIES = ("1 - Critical", "2 - High", "3 - Moderate", "4 - Low")
_TEAMS = ("Network", "Desktop", "Payroll", "Storage")
_PEOPLE = ("?", "Ada Moss", "Ben Reed", "Cy Hart", "Di Lowe")
_CATEGORIES = ("Printing", "Access", "Mail")


def write_sample_log(folder: Path, seed: int) -> None:
    """Writes `events.csv`. Incidents stop at any state, so that many stay open."""
    rng = random.Random(seed)
    with (folder / "events.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(COLUMNS)
        for index in range(_INCIDENTS):
            time = datetime(2024, 3, 1) + timedelta(hours=3 * index)
            priority, category = rng.choice(_PRIORITIES), rng.choice(_CATEGORIES)
            caller = f"Customer {rng.randrange(150)}"
            for state in _STATES[: rng.randint(1, len(_STATES))]:
                time += timedelta(minutes=rng.randint(5, 2000))
                written = f"{time.day}/{time.month}/{time:%Y %H:%M}"
                owners = rng.choice(_TEAMS), rng.choice(_PEOPLE)
                rows.writerow(
                    [f"T{100 + index}", written, state, priority, *owners, caller, category]
                )
