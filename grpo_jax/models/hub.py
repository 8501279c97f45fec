"""Finding a model's files."""

import functools
from pathlib import Path

import huggingface_hub

from grpo_jax.types import InputError


@functools.cache
def model_folder(name_or_folder: str, weights: bool = True) -> Path:
    """The folder itself, or a download of that Hugging Face name, with or without the weights."""
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        patterns = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
        try:
            download = huggingface_hub.snapshot_download(
                name_or_folder,
                allow_patterns=patterns + ["model*.safetensors"] * weights,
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
