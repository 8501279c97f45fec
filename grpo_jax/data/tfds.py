"""The base of TFDS builders whose examples are dataclasses. It needs no TensorFlow."""

import contextlib
import hashlib
import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from grpo_jax import records
from grpo_jax.data.cache import built_once
from grpo_jax.types import InputError

_SPLIT = "records"  # The suite deals them out, by the user's seed.


class RecordDataset(tfds.core.GeneratorBasedBuilder):
    """A subclass names its dataclass, and gives a feature for each of its fields."""

    VERSION = tfds.core.Version("1.0.0")
    RECORD: ClassVar[type]
    FEATURES: ClassVar[dict[str, Any]]

    def __init__(self, data_dir: Path, content: Sequence[Any] = ()) -> None:
        self._content = content
        super().__init__(data_dir=data_dir, file_format="array_record")

    @classmethod
    def load(
        cls,
        files: Sequence[Path],
        read: Callable[[], Iterable[Any]],
        cache_dir: str,
        settings: str = "",
    ) -> list[Any]:
        """Returns the records that `read` finds in `files`.

        They are cached for each state of the files, and for each `settings` that `read` depends on.
        """
        content: list[Any] = []

        def build(folder: Path) -> None:
            content.extend(read())
            if not content:
                raise InputError(f"There are no records in {', '.join(map(str, files))}.")
            with quiet():
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                cls(folder, content).download_and_prepare(download_config=config)

        name = f"{cls.name}-{cls.VERSION}-{_fingerprint(files, settings)}"
        cache = built_once(cache_dir, name, build)
        if content:
            return content
        with quiet():
            examples = cls(cache).as_data_source(_SPLIT)
            batch = examples.__getitems__(range(len(examples)))
        return [records.from_data(cls.RECORD, example) for example in batch]

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(self.FEATURES),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {_SPLIT: self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(map(vars, self._content))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """TFDS prints, logs, and draws a progress bar for each split."""
    absl = logging.getLogger("absl")
    level = absl.level
    absl.setLevel(logging.ERROR)
    tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        tfds.enable_progress_bar()
        absl.setLevel(level)


def _fingerprint(files: Sequence[Path], settings: str) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for file in files:
        try:
            with file.open("rb") as content:
                digest.update(ascii(file.name).encode())
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    return digest.hexdigest()[:16]
