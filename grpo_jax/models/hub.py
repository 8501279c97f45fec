"""Finds a model's files, and says which version of the model they are."""

import fnmatch
import functools
import hashlib
import json
from pathlib import Path

import huggingface_hub

from grpo_jax.types import InputError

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
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
