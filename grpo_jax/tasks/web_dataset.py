"""HotpotQA's paragraphs as a TFDS dataset."""

from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax.tasks.record_dataset import RecordDataset
from grpo_jax.tools.web import Page


class HotpotPages(RecordDataset):
    """The Wikipedia paragraphs of HotpotQA (Yang et al. 2018, CC BY-SA 4.0), one to a title."""

    RECORD = Page
    FEATURES: ClassVar[dict[str, Any]] = {
        name: tfds.features.Text() for name in ("title", "url", "text")
    }
