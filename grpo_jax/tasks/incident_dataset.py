"""The TFDS builder of an incident log."""

from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax.tasks.incident_log import Incident, read_incidents
from grpo_jax.tasks.record_dataset import RecordDataset

_TEXT = tfds.features.Text()


class IncidentLog(RecordDataset):
    """The incidents of a ServiceNow event log, each with its history."""

    RECORD = Incident
    FEATURES: ClassVar[dict[str, Any]] = {"number": _TEXT, "events": tfds.features.Sequence(_TEXT)}


def load_incidents(file: Path, cache_dir: str, states: str = "") -> list[Incident]:
    """Returns `read_incidents(file, states)`, from the cache if it has been read before."""
    return IncidentLog.load([file], lambda: read_incidents(file, states), cache_dir, states)
