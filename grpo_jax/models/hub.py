"""Finds a model's files and its tensors, by the rules of transformers, and says its version."""

import fnmatch
import functools
import json
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import jax.numpy as jnp
import safetensors

from grpo_jax.records import file_sha256
from grpo_jax.types import InputError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")  # In order of preference.
_COMPARED_ROWS = 4096  # At a time.
# The files of a folder that decide what a model computes and how its text is tokenized.
_MODEL_FILES = """*.safetensors *.safetensors.index.json config.json generation_config.json
    tokenizer*.json tokenizer.model vocab.json vocab.txt merges.txt special_tokens_map.json
    added_tokens.json chat_template.*"""


@functools.cache
def model_folder(name_or_folder: str, weights: bool = True) -> Path:
    """Returns the folder itself, or a download of `NAME` or `NAME@REVISION` from Hugging Face."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        name, _, revision = name_or_folder.partition("@")
        patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
        if weights:  # Of the same commit as the tokenizer, though the branch may have moved since.
            described = model_folder(name_or_folder, weights=False)
            revision, patterns = described.name, patterns + _weight_patterns(described)
        try:
            download = huggingface_hub.snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=["onnx/*", "openvino/*", "original/*", "runs/*"],
            )
        except Exception as error:  # The hub's failures share no base class.
            raise InputError(
                f"The model {name_or_folder!r} is not a folder, and Hugging Face did not serve it "
                f"({type(error).__name__}). Check the name, the network and, if it is gated, "
                "HF_TOKEN."
            ) from error
        folder = Path(download)
    if not (folder / "config.json").is_file():
        raise InputError(f"{name_or_folder} is not a Hugging Face model: it has no config.json.")
    return folder


def model_version(name_or_folder: str) -> str | dict[str, str]:
    """Returns a Hub model's commit, or for a folder the SHA-256 of each of the model's files."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        return model_folder(name_or_folder, weights=False).name
    digests = {}
    try:
        for file in sorted(folder.iterdir()):
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in _MODEL_FILES.split()):
                status = file.stat()
                state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                digests[file.name] = _sha256(file.absolute(), state)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return digests


def at_revision(name: str, revision: str) -> str:
    """Returns `NAME@REVISION`, in place of any revision that `name` has."""
    return f"{name.partition('@')[0]}@{revision}"


def _weight_patterns(folder: Path) -> list[str]:
    """Returns the usual names of weight files, and any others that the model's index lists."""
    try:
        listed = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        return ["model*.safetensors", *sorted(set(listed.values()))]
    except (OSError, ValueError, KeyError):  # The reader of the weights reports a damaged index.
        return ["model*.safetensors"]


@functools.cache
def _sha256(file: Path, state: tuple[int, ...]) -> str:
    """Reads a file once for each `state` of it, since weights take seconds to read."""
    return file_sha256(file).hex()


class TensorLocation(NamedTuple):
    """Says where a tensor is stored: in `file`, under `name`."""

    file: Path
    name: str


def _entry_file(folder: Path) -> Path | None:
    """Returns the file of weights, or the index of their shards, if the folder has one."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    files = (folder / name for name in ([named] if named else _USUAL_NAMES))
    return next((file for file in files if file.is_file()), None)


def find_tensors(folder: Path, prefix: str = "model.") -> dict[str, TensorLocation]:
    """Returns where each tensor is stored. Files that the index does not list are ignored.

    A model can be saved with or without its head, which adds `prefix` to its other names or
    leaves it off. Each tensor is found under both names.
    """
    entry = _entry_file(folder)
    if entry is None:
        raise InputError(
            f"{folder} has neither {' nor '.join(_USUAL_NAMES)}. Load the model with transformers "
            "and write it with save_pretrained."
        )
    index = _read_index(entry) if entry.suffix == ".json" else {}
    found: dict[str, TensorLocation] = {}
    for file in sorted(set(index.values())) or [entry]:
        for name in _names_in(file):
            if name not in found or index.get(name) == file:
                found[name] = TensorLocation(file, name)
    bare = {name.removeprefix(prefix): stored for name, stored in found.items()}
    return {prefix + name: stored for name, stored in bare.items()} | bare | found


def has_own_head(folder: Path) -> bool:
    """Returns whether the folder stores an output layer that differs from its embedding."""
    tensors = find_tensors(folder) if _entry_file(folder) else {}
    if EMBEDDING not in tensors or HEAD not in tensors:
        return False
    pair = tensors[EMBEDDING], tensors[HEAD]
    return not _are_equal(*pair, tuple(stored.file.stat().st_mtime_ns for stored in pair))


@functools.cache
def _are_equal(one: TensorLocation, other: TensorLocation, times_written: tuple[int, ...]) -> bool:
    """Compares two matrices a few rows at a time. `times_written` keeps the cache fresh."""
    with (
        safetensors.safe_open(one.file, "numpy") as first,
        safetensors.safe_open(other.file, "numpy") as second,
    ):
        left, right = first.get_slice(one.name), second.get_slice(other.name)
        if left.get_shape() != right.get_shape():
            return False
        rows = left.get_shape()[0]
        parts = (slice(i, min(i + _COMPARED_ROWS, rows)) for i in range(0, rows, _COMPARED_ROWS))
        return all(
            (left[p].astype(jnp.float32) == right[p].astype(jnp.float32)).all() for p in parts
        )


def _read_index(index: Path) -> dict[str, Path]:
    try:
        shards = json.loads(index.read_bytes())["weight_map"]
        return {name: index.parent / shard for name, shard in shards.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is damaged: it needs a weight_map of names to files.") from None


def _names_in(file: Path) -> list[str]:
    if not file.is_file():
        raise InputError(f"The index lists {file}, which is missing. Copy the whole model again.")
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            return tensors.keys()
    except safetensors.SafetensorError as error:
        raise InputError(f"The weights in {file} are damaged: {error}") from None
