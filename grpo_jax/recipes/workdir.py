"""A run's folder: where its parts lie, and its two JSON files."""

import json
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from grpo_jax.memory.database import FILE_IN_FOLDER
from grpo_jax.recipes.config import fields, from_fields, load_config
from grpo_jax.types import InputError

_FORMAT_VERSION = 1
_FIX_THE_WEIGHTS = {  # By method.
    "grpo": ("model.name", "model.lora_rank", "model.lora_alpha"),
    "memento": ("reuse.embedder",),
}
_FREE_ON_RESUME = ("system.", "remote.", "data.search_url", "data.mcp", "memento.servers")
_FREE_ENDINGS = (".base_url", ".api_key_env")


class Workdir:
    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise InputError(f"The workdir must be a folder, not {path}. Mount the bucket.")
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"The workdir {self.path} is a file, not a folder.")
        self.checkpoints = self.path / "checkpoints"
        self.memory = self.path / FILE_IN_FOLDER
        self.trajectories = self.path / "trajectories"
        self.plot = self.path / "summary.png"

    def create(self) -> None:
        try:
            self.trajectories.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the workdir {self.path}: {error.strerror}.") from None

    def lock(self) -> filelock.BaseFileLock:
        """Held until it is released, or the process ends."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        return lock

    def require_unused(self) -> None:
        """For a new run, which must overwrite neither a stranger's files nor an old result."""
        self.read("config")
        if self.read("summary"):
            raise InputError(
                f"{self.path} holds the results of a run whose checkpoints are gone. "
                "Use another workdir."
            )

    def holds_run(self) -> bool:
        """Whether there is anything to lose: a start that saved no checkpoint does not count."""
        return any(step.name.isdigit() for step in self.checkpoints.glob("*"))

    def config(self, overrides: dict[str, Any] | None = None) -> ConfigDict:
        if not self.holds_run() or (stored := self.read("config")) is None:
            raise InputError(f"{self.path} holds no run: it needs config.json and a checkpoint.")
        return from_fields(fields(ConfigDict(stored["config"])) | (overrides or {}))

    def config_here(self, overrides: dict[str, Any]) -> ConfigDict:
        """For this machine's devices, whatever hosts and mesh the run had."""
        mesh = {"system.mesh.data": -1, "system.mesh.fsdp": 1, "system.mesh.tensor": 1}
        return self.config(mesh | {"system.distributed": False} | overrides)

    def require_same(self, config: ConfigDict) -> None:
        """Refuses to go on with a run under settings that would change its results."""
        before = fields(self.config())
        changes = [
            f"{name} was {before[name]!r}, and is now {value!r}"
            for name, value in fields(config).items()
            if value != before[name]
            and not name.startswith(_FREE_ON_RESUME)
            and not name.endswith(_FREE_ENDINGS)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with another config: {'; '.join(changes)}. "
                "Use the same config to resume it, or another workdir."
            )

    def require_same_weights(self, config: ConfigDict) -> None:
        trained = self.config()
        for name in ("method", *_FIX_THE_WEIGHTS[trained.method]):
            if config[name] != trained[name]:
                raise InputError(f"{self.path} was trained with {name}={trained[name]}.")
        if (config.grpo.variant == "ppo") != (trained.grpo.variant == "ppo"):  # The value head.
            raise InputError(f"{self.path} was trained with grpo.variant={trained.grpo.variant}.")

    def read(self, name: str) -> dict[str, Any] | None:
        file = self.path / f"{name}.json"
        if not file.exists():
            return None
        try:
            stored = json.loads(file.read_bytes())
            newer = stored.pop("format_version") > _FORMAT_VERSION
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged, or was not written by grpo-jax.") from None
        if newer:
            raise InputError(f"{file} is from a newer grpo-jax. Upgrade to read it.")
        return stored

    def write(self, name: str, content: dict[str, Any]) -> None:
        draft = self.path / f"{name}.json.tmp"
        draft.write_text(json.dumps({"format_version": _FORMAT_VERSION, **content}) + "\n")
        draft.replace(draft.with_suffix(""))


def choose_config(name: str | None, workdir: str | None, overrides: dict[str, Any]) -> ConfigDict:
    """The named config, or else the run's."""
    if name:
        return load_config(name, overrides)
    if workdir:
        return Workdir(workdir).config_here(overrides)
    raise InputError("Give --workdir, --config, or both.")
