"""The TFDS builder of function-calling cases."""

from dataclasses import fields

import tensorflow_datasets as tfds

from grpo_jax.tasks.bfcl_files import Case
from grpo_jax.tasks.record_dataset import RecordDataset


class BfclCases(RecordDataset):
    """Requests in BFCL's format, each with its tools and the calls that pass."""

    RECORD = Case
    FEATURES = dict.fromkeys([field.name for field in fields(Case)], tfds.features.Text())
