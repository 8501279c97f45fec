"""Reads a data set of Hugging Face's or of TensorFlow Datasets (TFDS) as rows of JSON data.

Images, audio and video are left out, with the column that holds them. No code of a data set's own
is run.

Hugging Face's is read by name, or from a folder that `save_to_disk` wrote or that is laid out as a
repository on the Hub. In the latter case its JSON, CSV and TSV files are read by `data.records`,
which keeps "007" and "2024-01-05" as they were written, where Arrow would make a number and a time
of them.

TFDS's must be prepared already, as TFRecord, ArrayRecord or Parquet. It is read without TensorFlow:

    Text, bytes         text, as UTF-8; bytes that are not become U+FFFD
    ClassLabel          the label's name, or None for an unlabelled example
    Tensor, Sequence    lists
    FeaturesDict        a dict; as in TFDS, a sequence of dicts is a dict of lists
"""

import itertools
import logging
import os
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.data import records
from grpo_jax.data.records import SPLIT_NAMES, Placed
from grpo_jax.types import InputError

_HF, _TFDS = "hf:", "tfds:"
_SAVED = ("dataset_dict.json", "state.json")  # What `save_to_disk` writes, for splits or for one.
_INFO_FILE = "dataset_info.json"
_TFRECORD_HEADER = struct.Struct("<Q4x")  # The record's length, and a checksum of that.
_TFRECORD_FOOTER_BYTES = 4
_HOW_TO_PREPARE = (
    "Prepare it with `tfds build NAME --file_format=array_record`, or set TFDS_DATA_DIR to where "
    "it is."
)

_ReadFile = Callable[[Path], Iterable[Placed]]

_log = logging.getLogger(__name__)


class Label(int):
    """Holds a class label: the number that the data set stores, with its `name` if it has one."""

    name: str | None = None


def is_dataset(path: str) -> bool:
    """Returns whether `path` names a data set and not a file: it has a prefix, or is a folder."""
    return path.startswith((_HF, _TFDS)) or Path(path).is_dir()


def read_dataset(path: str, splits: Mapping[str, str], read_file: _ReadFile) -> Iterator[Placed]:
    """Yields each example as a row, with its place for error messages.

    A row's field `split` is "train", "validation" or "test". If only one split is read, it is ""
    instead, since that one has to be divided among all three. But in Hugging Face's, a column of
    that name is then kept if it names our splits.

    Args:
      path: a folder, `hf:FOLDER:CONFIG`, `hf:OWNER/NAME[:CONFIG][@REVISION]`, or
        `tfds:NAME[/CONFIG][:VERSION]`.
      splits: for each of our splits, the published one or a slice of it, as in
        {"train": "train[:5000]", "test": "validation"}. If empty, they are matched by name.
      read_file: reads one JSON, CSV or TSV file of a folder.
    """
    return _read_tfds(path, splits) if _is_tfds(path) else _read_hf(path, splits, read_file)


def _is_tfds(path: str) -> bool:
    if path.startswith(_HF) or any((Path(path) / name).is_file() for name in _SAVED):
        return False
    marks = ("*/" * depth + "features.json" for depth in range(4))
    return path.startswith(_TFDS) or any(any(Path(path).glob(mark)) for mark in marks)


def _choose_splits(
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


def _media_columns(where: str, features: Any, kinds: Any) -> list[str]:
    """Returns the columns that a text model cannot use. `kinds` is a library's feature types."""

    def has_media(feature: Any) -> bool:
        if isinstance(feature, kinds.Image | kinds.Audio | kinds.Video):
            return True
        if hasattr(feature, "feature"):  # A list.
            return has_media(feature.feature)
        return hasattr(feature, "values") and any(map(has_media, feature.values()))

    if media := [name for name, feature in features.items() if has_media(feature)]:
        _log.warning("%s: left out the images, audio or video in %s.", where, ", ".join(media))
    return media


def _read_hf(path: str, splits: Mapping[str, str], read_file: _ReadFile) -> Iterator[Placed]:
    import datasets  # It takes seconds, and only this reader needs it.

    try:
        published = _hf_splits(path, read_file, datasets)
        chosen = _choose_splits(path, splits, list(published))
        sizes = {name: len(rows) for name, rows in published.items()}
        for slices, ours in chosen:
            for part in datasets.ReadInstruction.from_spec(slices).to_absolute(sizes):
                rows = published[part.splitname]
                span = range(len(rows))[part.from_ : part.to]
                if isinstance(rows, list):
                    placed = [(place, dict(row)) for place, row in rows[span.start : span.stop]]
                else:
                    placed = _hf_rows(f"{path}, split {part.splitname}", rows, span, datasets)
                has_own = len(chosen) == 1 and all(
                    str(row.get("split") or "").strip().lower() in SPLIT_NAMES for _, row in placed
                )
                for place, row in placed:
                    split = row.get("split") if has_own else ours if len(chosen) > 1 else ""
                    yield place, row | {"split": split}
    except InputError:
        raise
    except Exception as error:  # The library and the Hub have no common type of error.
        cause = " ".join(str(error).split())[:300]
        fix = "Give a folder of data files, or one that save_to_disk or TFDS wrote."
        if path.startswith(_HF):
            fix = "Check the name, the network and, if it is gated, HF_TOKEN."
        if "config" in cause.lower():
            fix = f"Name one of its configs: hf:{path.removeprefix(_HF)}:CONFIG."
        raise InputError(f"Cannot read {path} ({type(error).__name__}: {cause}). {fix}") from None


def _hf_splits(path: str, read_file: _ReadFile, datasets: Any) -> Mapping[str, Any]:
    """Returns each published split, as a `Dataset` or as a list of rows with their places."""
    name, config, revision = path, "", ""
    if path.startswith(_HF):
        name, _, revision = path.removeprefix(_HF).removeprefix("//datasets/").partition("@")
        name, _, config = name.partition(":")
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.absolute())
        if any((folder / saved).is_file() for saved in _SAVED):
            found = datasets.load_from_disk(name)
            return found if isinstance(found, dict) else {"train": found}
    builder = datasets.load_dataset_builder(name, config or None, revision=revision or None)
    files = builder.config.data_files or {}
    suffixes = {Path(file).suffix.lower() for listed in files.values() for file in listed}
    if folder.is_dir() and suffixes and suffixes <= set(records.TEXT_ENDINGS):
        return {
            str(split): [row for file in listed for row in read_file(Path(file))]
            for split, listed in files.items()
        }
    builder.download_and_prepare()
    return {str(split): rows for split, rows in builder.as_dataset().items()}


def _hf_rows(where: str, dataset: Any, span: range, datasets: Any) -> list[Placed]:
    """Returns the examples of a `Dataset` whose indices are in `span`."""
    media = _media_columns(where, dataset.features, datasets)
    dataset = dataset.with_format(None).remove_columns(media)
    labels = {n: f for n, f in dataset.features.items() if isinstance(f, datasets.ClassLabel)}
    columns, placed = dataset[span.start : span.stop], []
    for number, values in zip(span, zip(*columns.values(), strict=True), strict=True):
        row = records.as_json_data(dict(zip(columns, values, strict=True)))
        for name, feature in labels.items():
            if row[name] is not None:
                row[name] = label = Label(row[name])
                label.name = feature.int2str(int(label)) if label >= 0 else None
        place = f"{where}, example {number + 1}"
        placed.append((place, records.as_record(place, row, {})))
    return placed


def _read_tfds(path: str, splits: Mapping[str, str]) -> Iterator[Placed]:
    import tensorflow_datasets as tfds  # It takes seconds, and only this reader needs it.

    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    try:
        if path.startswith(_TFDS):
            name = path.removeprefix(_TFDS)
            builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
        else:
            builder = tfds.builder_from_directory(_prepared_folder(Path(path)))
        media = _media_columns(path, builder.info.features, tfds.features)
        kept = {name: kind for name, kind in builder.info.features.items() if name not in media}
        features = tfds.features.FeaturesDict(kept)
        chosen = _choose_splits(path, splits, list(builder.info.splits))
        for published, ours in chosen:
            for number, record in enumerate(_serialised(builder, published), start=1):
                example = _as_json(features.deserialize_example_np(record), features, tfds.features)
                row = dict(zip(records.field_names(example, {}), example.values(), strict=True))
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


def _serialised(builder: Any, split: str) -> list[bytes]:
    """Returns the serialised examples of a split, or of a slice of one."""
    info = builder.info.splits[split]
    if not info.num_examples:
        return []
    if builder.info.file_format is None or builder.info.file_format.value == "tfrecord":
        found = [
            record
            for part in info.file_instructions
            for record in itertools.islice(
                _tfrecords(part.filename), part.skip, part.skip + part.take
            )
        ]
    else:
        source = builder.as_data_source(split).data_source
        found = source.__getitems__(range(len(source)))
    if len(found) != info.num_examples:
        raise InputError(
            f"The split {split} of {builder.data_dir} should have {info.num_examples} examples, "
            f"but gives {len(found)}. Prepare it again, with --file_format=array_record."
        )
    return found


def _tfrecords(filename: str) -> Iterator[bytes]:
    """Yields the whole records of a TFRecord file, which TFDS reads only through TensorFlow."""
    with Path(filename).open("rb") as file:
        while len(header := file.read(_TFRECORD_HEADER.size)) == _TFRECORD_HEADER.size:
            (length,) = _TFRECORD_HEADER.unpack(header)
            record = file.read(length)
            if len(file.read(_TFRECORD_FOOTER_BYTES)) == _TFRECORD_FOOTER_BYTES:
                yield record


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
        case int() if isinstance(feature, kinds.ClassLabel):
            return feature.int2str(value) if value >= 0 else None
        case float() if float(np.float32(value)) == value:  # TFDS stores floats in 32 bits.
            return float(str(np.float32(value)))  # 0.1, and not 0.10000000149.
    return records.as_json_data(value)
