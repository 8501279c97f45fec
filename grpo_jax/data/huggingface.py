"""Reads a Hugging Face data set as rows of JSON data: by name, or from a folder.

A folder may be what `save_to_disk` wrote, or be laid out as a repository on the Hub. In the latter
case its JSON, CSV and TSV files are read by `data.records`, which keeps "007" and "2024-01-05" as
they were written, where Arrow would make a number and a time of them. Images, audio and video are
left out. No code of a data set's own is run.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from grpo_jax.data import records
from grpo_jax.data.records import SPLIT_NAMES, Placed
from grpo_jax.data.tfds import choose_splits
from grpo_jax.types import InputError

PREFIX = "hf:"

_SAVED = ("dataset_dict.json", "state.json")  # What `save_to_disk` writes, for splits or for one.
_TEXT_FILES = (".json", ".jsonl", ".csv", ".tsv")

_ReadFile = Callable[[Path], Iterable[Placed]]

_log = logging.getLogger(__name__)


class Label(int):
    """Holds a class label: the number that the data set stores, with its `name` if it has one."""

    name: str | None = None


def is_dataset(path: str) -> bool:
    """Returns whether `path` is `hf:NAME`, or a folder that is not one of TFDS's."""
    if path.startswith(PREFIX) or any((Path(path) / name).is_file() for name in _SAVED):
        return True
    marks = ("*/" * depth + "features.json" for depth in range(4))
    return Path(path).is_dir() and not any(any(Path(path).glob(mark)) for mark in marks)


def read_dataset(path: str, splits: Mapping[str, str], read_file: _ReadFile) -> Iterator[Placed]:
    """Yields each example as a row, with its place for error messages.

    A row's field `split` is as in `tfds.read_dataset`. Of a single split, a column of that name is
    kept if it names our splits.

    Args:
      path: a folder, `hf:FOLDER:CONFIG`, or `hf:OWNER/NAME[:CONFIG][@REVISION]`.
      splits: for each of our splits, the published one to read, as in {"train": "train[:5000]"}.
      read_file: reads one JSON, CSV or TSV file of a folder.
    """
    import datasets  # It takes seconds, and only this reader needs it.

    try:
        published = _load(path, read_file, datasets)
        chosen = choose_splits(path, splits, list(published))
        sizes = {name: len(rows) for name, rows in published.items()}
        for slices, ours in chosen:
            for part in datasets.ReadInstruction.from_spec(slices).to_absolute(sizes):
                rows = published[part.splitname]
                span = range(len(rows))[part.from_ : part.to]
                if isinstance(rows, list):
                    placed = [(place, dict(row)) for place, row in rows[span.start : span.stop]]
                else:
                    placed = _rows(f"{path}, split {part.splitname}", rows, span, datasets)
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
        if path.startswith(PREFIX):
            fix = "Check the name, the network and, if it is gated, HF_TOKEN."
        if "config" in cause.lower():
            fix = f"Name one of its configs: hf:{path.removeprefix(PREFIX)}:CONFIG."
        raise InputError(f"Cannot read {path} ({type(error).__name__}: {cause}). {fix}") from None


def _load(path: str, read_file: _ReadFile, datasets: Any) -> Mapping[str, Any]:
    """Returns each published split, as a `Dataset` or as a list of rows with their places."""
    name, config, revision = path, "", ""
    if path.startswith(PREFIX):
        name, _, revision = path.removeprefix(PREFIX).removeprefix("//datasets/").partition("@")
        name, _, config = name.partition(":")
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.absolute())
        if any((folder / saved).is_file() for saved in _SAVED):
            found = datasets.load_from_disk(name)
            return found if isinstance(found, dict) else {"train": found}
    builder = datasets.load_dataset_builder(name, config or None, revision=revision or None)
    files = builder.config.data_files or {}
    suffixes = {Path(file).suffix.lower() for listed in files.values() for file in listed}
    if folder.is_dir() and suffixes and suffixes <= set(_TEXT_FILES):
        return {
            str(split): [row for file in listed for row in read_file(Path(file))]
            for split, listed in files.items()
        }
    builder.download_and_prepare()
    return {str(split): rows for split, rows in builder.as_dataset().items()}


def _rows(where: str, dataset: Any, span: range, datasets: Any) -> list[Placed]:
    """Returns the examples of a `Dataset` whose indices are in `span`."""

    def has_media(feature: Any) -> bool:
        if isinstance(feature, dict):
            return any(map(has_media, feature.values()))
        if hasattr(feature, "feature"):  # A list.
            return has_media(feature.feature)
        return isinstance(feature, datasets.Image | datasets.Audio | datasets.Video)

    if media := [name for name, feature in dataset.features.items() if has_media(feature)]:
        _log.warning("%s: left out the images, audio or video in %s.", where, ", ".join(media))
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
