"""The TFDS builder of questions about databases."""

import tensorflow_datasets as tfds

from grpo_jax.tasks.record_dataset import RecordDataset
from grpo_jax.tasks.sql_files import Question

_TEXT = tfds.features.Text()


class SqlQuestions(RecordDataset):
    """Questions about SQLite databases, each with the query that answers it."""

    RECORD = Question
    FEATURES = dict.fromkeys(["id", "text", "sql", "database", "split"], _TEXT) | {
        "shorter": tfds.features.Sequence(_TEXT)
    }
