"""HotpotQA's paragraphs and questions as TFDS datasets."""

from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax.tasks.record_dataset import RecordDataset
from grpo_jax.tasks.web_files import Question
from grpo_jax.tools.web import Page


class HotpotPages(RecordDataset):
    """The Wikipedia paragraphs of HotpotQA (Yang et al. 2018, CC BY-SA 4.0), one to a title."""

    RECORD = Page
    FEATURES: ClassVar[dict[str, Any]] = {
        name: tfds.features.Text() for name in ("title", "url", "text")
    }


class HotpotQuestions(RecordDataset):
    """The questions of HotpotQA (Yang et al. 2018, CC BY-SA 4.0), with their supporting facts."""

    RECORD = Question
    FEATURES: ClassVar[dict[str, Any]] = {
        **{name: tfds.features.Text() for name in ("file", "question", "answer", "support")},
        "titles": tfds.features.Sequence(tfds.features.Text()),
    }
