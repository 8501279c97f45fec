"""Reads a prepared TensorFlow Datasets (TFDS) data set as rows of JSON data, without TensorFlow.

Nothing is downloaded. The files may be TFRecord, ArrayRecord or Parquet. Features are read so:

    Text, bytes         text, as UTF-8; bytes that are not become U+FFFD
    ClassLabel          the label's name, or None for an unlabelled example
    Tensor, Sequence    lists
    FeaturesDict        a dict; as in TFDS, a sequence of dicts is a dict of lists
    Image, Audio, Video left out, with the column that holds them
"""

import itertools
import logging
import math
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.data.records import SPLIT_NAMES, Placed, field_names
from grpo_jax.types import InputError

_PREFIX = "tfds:"
_INFO_FILE = "dataset_info.json"
_TFRECORD_HEADER = struct.Struct("<Q4x")  # The record's length, and a checksum of that.
_TFRECORD_FOOTER_BYTES = 4
_HOW_TO_PREPARE = (
    "Prepare it with `tfds build NAME --file_format=array_record`, or set TFDS_DATA_DIR to where "
    "it is."
)

_log = logging.getLogger(__name__)


def is_dataset(path: str) -> bool:
    """Returns whether `path` names a TFDS data set and not a file: `tfds:NAME`, or any folder."""
    return path.startswith(_PREFIX) or Path(path).is_dir()


def read_dataset(path: str, splits: Mapping[str, str]) -> Iterator[Placed]:
    """Yields each example as a row, with its place for error messages.

    A row's field `split` is "train", "validation" or "test". If only one split is read, it is ""
    instead, since that one has to be divided among all three.

    Args:
      path: `tfds:NAME[/CONFIG][:VERSION]`, or a folder that holds one prepared data set.
      splits: for each of our splits, the published one to read, in TFDS's slicing syntax, as in
        {"train": "train[:5000]", "test": "validation"}. If empty, they are matched by name.
    """
    import tensorflow_datasets as tfds  # It takes seconds, and only this reader needs it.

    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    try:
        if path.startswith(_PREFIX):
            name = path.removeprefix(_PREFIX)
            builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
        else:
            builder = tfds.builder_from_directory(_prepared_folder(Path(path)))
        features = _without_media(path, builder.info.features, tfds.features)
        chosen = choose_splits(path, splits, list(builder.info.splits))
        for published, ours in chosen:
            for number, record in enumerate(_records(builder, published), start=1):
                example = _as_json(features.deserialize_example_np(record), features, tfds.features)
                row = dict(zip(field_names(example, {}), example.values(), strict=True))
                row["split"] = ours if len(chosen) > 1 else ""
                yield f"{path}, split {published}, example {number}", row
    except InputError:
        raise
    except tfds.core.registered.DatasetNotFoundError:
        raise InputError(
            f"{path} is not prepared in {data_dir}. "
            f"{_HOW_TO_PREPARE} If it has several configs, name one: tfds:NAME/CONFIG."
        ) from None
    except Exception as error:  # TFDS and its readers have no common type of error.
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}: {cause}). If its files are damaged or "
            "missing, prepare it again."
        ) from None


def _prepared_folder(folder: Path) -> Path:
    """Returns the one prepared data set at or below `folder`, as in NAME/CONFIG/VERSION."""
    infos = (file for depth in range(4) for file in folder.glob("*/" * depth + _INFO_FILE))
    # TFDS builds in a folder with "incomplete" in its name, and renames that at the end.
    found = sorted(f.parent for f in infos if "incomplete" not in str(f.relative_to(folder)))
    if not found:
        raise InputError(
            f"The folder {folder} holds no prepared TFDS data set (no {_INFO_FILE}). Give one, or "
            "a file of prompts."
        )
    if len(found) > 1:
        raise InputError(
            f"{folder} holds {len(found)} prepared data sets. Give the folder of one, such as "
            f"{found[-1]}."
        )
    return found[0]


def choose_splits(
    path: str, given: Mapping[str, str], published: Collection[str]
) -> list[tuple[str, str]]:
    """Returns (the published split or slice, our split) for each one to read."""
    fix = "Say which serve, as in --config.data.splits=train=NAME,test=OTHER."
    for ours, theirs in given.items():
        if not SPLIT_NAMES.get(ours):
            raise InputError(f"data.splits names {ours!r}, not train, validation or test.")
        if any(part.partition("[")[0].strip() not in published for part in theirs.split("+")):
            raise InputError(f"{path} has no split {theirs!r}, only {', '.join(published)}.")
    if given:
        chosen = [(theirs, SPLIT_NAMES[ours]) for ours, theirs in given.items()]
    elif len(published) == 1:
        chosen = [(name, "train") for name in published]
        if SPLIT_NAMES.get(chosen[0][0], "train") != "train":
            _log.warning("%s has only the split %s, so part of it is trained on.", path, *published)
    else:
        # The first word decides, as in "validation_matched".
        named = {name: SPLIT_NAMES.get(name.lower().partition("_")[0]) for name in published}
        chosen = [(name, ours) for name, ours in sorted(named.items()) if ours]
        if others := [name for name, ours in named.items() if not ours]:
            _log.warning("%s: left out the splits %s. %s", path, ", ".join(others), fix)
    if all(ours != "train" for _, ours in chosen):
        raise InputError(f"None of {path}'s splits ({', '.join(published)}) is to train on. {fix}")
    return chosen


def _records(builder: Any, split: str) -> list[bytes]:
    """Returns the serialised examples of a split, or of a slice of one."""
    info = builder.info.splits[split]
    if not info.num_examples:
        return []
    if builder.info.file_format is None or builder.info.file_format.value == "tfrecord":
        records = [
            record
            for part in info.file_instructions
            for record in itertools.islice(
                _tfrecords(part.filename), part.skip, part.skip + part.take
            )
        ]
    else:
        source = builder.as_data_source(split).data_source
        records = source.__getitems__(range(len(source)))
    if len(records) != info.num_examples:
        raise InputError(
            f"The split {split} of {builder.data_dir} should have {info.num_examples} examples, "
            f"but gives {len(records)}. Prepare it again, with --file_format=array_record."
        )
    return records


def _tfrecords(filename: str) -> Iterator[bytes]:
    """Yields the whole records of a TFRecord file, which TFDS reads only through TensorFlow."""
    with Path(filename).open("rb") as file:
        while len(header := file.read(_TFRECORD_HEADER.size)) == _TFRECORD_HEADER.size:
            (length,) = _TFRECORD_HEADER.unpack(header)
            record = file.read(length)
            if len(file.read(_TFRECORD_FOOTER_BYTES)) == _TFRECORD_FOOTER_BYTES:
                yield record


def _without_media(path: str, features: Any, kinds: Any) -> Any:
    """Returns the columns of `features` that a text model can use. `kinds` is `tfds.features`."""

    def has_media(feature: Any) -> bool:
        if isinstance(feature, kinds.Image | kinds.Audio | kinds.Video):
            return True
        if isinstance(feature, kinds.Sequence):
            return has_media(feature.feature)
        return isinstance(feature, kinds.FeaturesDict) and any(map(has_media, feature.values()))

    if media := [name for name in features.keys() if has_media(features[name])]:  # noqa: SIM118
        _log.warning("%s: left out the images, audio or video in %s.", path, ", ".join(media))
    return kinds.FeaturesDict({k: feature for k, feature in features.items() if k not in media})


def _as_json(value: Any, feature: Any, kinds: Any) -> Any:
    """Returns a decoded feature as JSON data. `kinds` is `tfds.features`."""
    while isinstance(feature, kinds.Sequence):
        feature = feature.feature
    match value:
        case np.ndarray() | np.generic():
            return _as_json(value.tolist(), feature, kinds)
        case dict():
            return {key: _as_json(value[key], feature[key], kinds) for key in sorted(value)}
        case list():
            return [_as_json(item, feature, kinds) for item in value]
        case bytes():
            return value.decode(errors="replace")
        case int() if isinstance(feature, kinds.ClassLabel):
            return feature.int2str(value) if value >= 0 else None
        case float() if math.isnan(value):
            return None
        case float() if float(np.float32(value)) == value:  # TFDS stores floats in 32 bits.
            return float(str(np.float32(value)))  # 0.1, and not 0.10000000149.
    return value
