"""Packaging: `experiments/` and `configs/` are installed inside the one import name."""

from setuptools import find_packages, setup

BESIDE = ["experiments", "configs"]

setup(
    name="grpo-jax",
    version="0.1.0",
    description="Improve a tool-using agent: train it with GRPO, or remember what worked.",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["grpo_jax*"]),
        *(f"grpo_jax.{name}" for name in find_packages(include=[f"{top}*" for top in BESIDE])),
    ],
    package_dir={"grpo_jax": "grpo_jax", **{f"grpo_jax.{top}": top for top in BESIDE}},
    package_data={"grpo_jax": ["py.typed"], "grpo_jax.serving": ["status.html"]},
    entry_points={"console_scripts": ["grpo-jax = grpo_jax.experiments.cli:main"]},
    install_requires=[
        "absl-py",
        "aiohttp>=3.10",
        "array-record",
        "fastapi",
        "filelock>=3.12",
        "flax>=0.12",
        "httpx",
        "huggingface-hub",
        "importlib-resources",  # tensorflow-datasets needs it and does not say so.
        "jax>=0.10",
        "jaxtyping",
        "jinja2",
        "jsonschema>=4.18",
        "matplotlib",
        "ml-collections",
        "numpy",
        "openai",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.12",
        "prometheus-client",
        "psutil",
        "pydantic>=2",
        "python-crfsuite",
        "rich",
        "safetensors",
        "scann; sys_platform == 'linux' and python_version < '3.14'",
        "scikit-learn",
        "scipy",
        "tensorboardX",
        "tensorflow-datasets",
        "transformers>=5",
        "uvicorn[standard]",
    ],
    extras_require={
        "cuda": ["jax[cuda12]"],
        "tpu": ["jax[tpu]"],
        "test": [
            "import-linter",
            "mypy",
            "openai-agents",
            "pytest",
            "pytest-xdist>=3.8",
            "ruff",
            "selenium",
            "torch==2.13.0",
            "transformers[serving]",
        ],
    },
)
