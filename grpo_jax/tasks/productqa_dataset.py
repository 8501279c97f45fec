"""The TFDS builder of one category of ProductQA."""

from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax.tasks.productqa_files import Question
from grpo_jax.tasks.record_dataset import RecordDataset

_TEXT = tfds.features.Text()


class ProductQuestions(RecordDataset):
    """Shoppers' questions about one category of ProductQA (Feng et al. 2024, Apache-2.0)."""

    RECORD = Question
    FEATURES: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("asin", "question", "explanation", "knowledge", "sql"), _TEXT),
        "answers": tfds.features.Sequence(_TEXT),
    }
