"""Builds ScaNN over FOLDER/vectors.npy, in a process of its own because it holds the GIL."""

import math
import sys
from pathlib import Path

import numpy as np


def build(folder: Path) -> None:
    import scann

    vectors = np.load(folder / "vectors.npy", mmap_mode="r")
    leaves = math.isqrt(len(vectors))
    builder = scann.scann_ops_pybind.builder(vectors, 10, "dot_product")
    builder.tree(leaves, max(16, leaves // 8), training_sample_size=min(len(vectors), 100_000))
    builder.score_ah(2, anisotropic_quantization_threshold=0.2).build().serialize(str(folder))


if __name__ == "__main__":
    build(Path(sys.argv[1]))
