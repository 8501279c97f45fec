"""The TFDS builder of an incident log."""

from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax.tasks.incident_log import Incident
from grpo_jax.tasks.record_dataset import RecordDataset

_TEXT = tfds.features.Text()


class IncidentLog(RecordDataset):
    """The incidents of a ServiceNow event log, each with its history."""

    RECORD = Incident
    FEATURES: ClassVar[dict[str, Any]] = {"number": _TEXT, "events": tfds.features.Sequence(_TEXT)}
