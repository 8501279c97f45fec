"""Trains a CRF. A large one is trained in a subprocess, because CRFsuite holds the GIL.

This module lies outside `adapter/` so that the subprocess need not import that package.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pycrfsuite

_SETTINGS = {"c1": 0.0, "c2": 0.2, "max_iterations": 30, "feature.possible_transitions": True}
_MAX_IN_PROCESS = 200

TaggedTokens = tuple[Any, list[str]]  # Each token's features, and its tag.


def train_crf(examples: Iterable[TaggedTokens], count: int) -> bytes:
    """Trains on the `count` examples, and returns the model in CRFsuite's format."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model"
        if count <= _MAX_IN_PROCESS:
            _train(examples, model)
        else:
            with tempfile.TemporaryFile() as file:
                for example in examples:
                    pickle.dump(example, file)
                file.seek(0)
                subprocess.run([sys.executable, "-m", __name__, model], stdin=file, check=True)
        return model.read_bytes()


def _train(examples: Iterable[TaggedTokens], model: Path) -> None:
    trainer = pycrfsuite.Trainer("lbfgs", _SETTINGS, verbose=False)
    for features, tags in examples:
        trainer.append(features, tags)
    trainer.train(str(model))


def _from_input() -> Iterator[TaggedTokens]:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        yield pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    os.nice(10)
    _train(_from_input(), Path(sys.argv[1]))
