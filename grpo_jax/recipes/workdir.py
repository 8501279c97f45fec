"""A run's folder: where its parts lie, and its two JSON files."""

import functools
import json
import re
import uuid
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from grpo_jax.memory.database import FILE_IN_FOLDER
from grpo_jax.recipes.config import fields, from_fields, load_config, overridden
from grpo_jax.recipes.mirror import Mirror, is_remote
from grpo_jax.records import reading
from grpo_jax.types import InputError

_FORMAT_VERSION = 1
_FIX_THE_WEIGHTS = {  # By method.
    "grpo": ("model.name", "model.lora_rank", "model.lora_alpha"),
    "memento": ("reuse.embedder",),
}
_FREE_ON_RESUME = re.compile(
    r"(system|remote)\..*|.*\.(base_url|api_key_env)|data\.(search_url|mcp)|memento\.servers"
    r"|sandbox\.(concurrency|max_open|allow_unisolated)"
)


class Workdir:
    """`path` may be in a bucket or on a mounted drive. `local` is then a copy, until `publish`."""

    def __init__(self, path: epath.PathLike) -> None:
        scheme, is_url, _ = str(path).partition("://")
        if is_url and scheme != "gs":
            raise InputError(f"A workdir is a folder or starts with gs://, unlike {path}.")
        self.path = epath.Path(path if is_url else Path(path).expanduser())
        try:
            is_file = self.path.exists() and not self.path.is_dir()
        except Exception as error:  # A bucket's failures share no base class.
            raise InputError(f"Cannot reach the workdir {self.path}: {error}") from None
        if is_file:
            raise InputError(f"The workdir {self.path} is a file, not a folder.")
        self.checkpoints = self.path / "checkpoints"

    @functools.cached_property
    def _mirror(self) -> Mirror | None:
        is_copied = is_remote(self.path)
        return Mirror(self.path, (FILE_IN_FOLDER, "metrics.jsonl")) if is_copied else None

    @property
    def local(self) -> Path:
        return self._mirror.path if self._mirror else Path(self.path)

    @property
    def memory(self) -> Path:
        return self.local / FILE_IN_FOLDER

    def publish(self) -> None:
        if self._mirror:
            self._mirror.publish()

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the workdir {self.path}: {error.strerror}.") from None

    def require_unused(self) -> None:
        """For a new run, which must overwrite neither a stranger's files nor an old result."""
        self.read("config")
        if self.read("sweep"):
            raise InputError(f"{self.path} holds a sweep. Use another workdir.")
        if self.read("summary"):
            raise InputError(
                f"{self.path} holds the results of a run whose checkpoints are gone. "
                "Use another workdir."
            )

    def holds_run(self) -> bool:
        """Whether there is anything to lose: a start that saved no checkpoint does not count."""
        steps = (step for step in self.checkpoints.glob("*") if step.name.isdigit())
        if "://" in str(self.path):  # A bucket cannot rename a folder, so Orbax marks a whole one.
            return any((step / "commit_success.txt").exists() for step in steps)
        return any(steps)

    def config(self, overrides: dict[str, Any] | None = None) -> ConfigDict:
        if not self.holds_run():
            raise InputError(f"{self.path} holds no run: it needs config.json and a checkpoint.")
        return overridden(self.stored_config(), overrides or {})

    def stored_config(self) -> ConfigDict:
        if (stored := self.read("config")) is None:
            raise InputError(f"{self.path} holds no run: it has no config.json.")
        return from_fields(fields(ConfigDict(stored["config"])))

    def config_here(self, overrides: dict[str, Any]) -> ConfigDict:
        """For this machine's devices, whatever hosts and mesh the run had."""
        mesh = {"system.mesh.data": -1, "system.mesh.fsdp": 1, "system.mesh.tensor": 1}
        return self.config(mesh | {"system.distributed": False} | overrides)

    def require_same(self, config: ConfigDict) -> None:
        """Refuses settings that would change a run's results. More steps only extend it."""
        before = fields(self.config())
        before["grpo.steps"] = max(before["grpo.steps"], config.grpo.steps)
        changes = [
            f"{name} was {before[name]!r}, and is now {value!r}"
            for name, value in fields(config).items()
            if value != before[name] and not _FREE_ON_RESUME.fullmatch(name)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with another config: {'; '.join(changes)}. "
                "Use the same config to resume it, or another workdir. To branch from its weights, "
                "add --config.warm_start.run."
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
        with reading(file, file.read_bytes(), _FORMAT_VERSION) as stored:
            return stored

    def write(self, name: str, content: dict[str, Any]) -> None:
        draft = self.path / f"{name}.{uuid.uuid4().hex}.tmp"  # An array job's cells write at once.
        try:
            draft.write_text(json.dumps({"format_version": _FORMAT_VERSION, **content}) + "\n")
            draft.replace(self.path / f"{name}.json")
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None

    def reopen(self) -> None:
        """Sets a finished run's summary aside, under the step at which it was made."""
        steps = self.config().grpo.steps
        (self.path / "summary.json").replace(self.path / f"summary_step_{steps}.json")


def local_path(path: str | Path) -> Path:
    """`Path` would take gs://bucket for a folder here, named gs:."""
    if "://" in str(path):
        raise InputError(f"Give a path on this machine, not {path}.")
    return Path(path).expanduser()


def choose_config(name: str | None, workdir: str | None, overrides: dict[str, Any]) -> ConfigDict:
    """The named config, or else the run's."""
    if name:
        return load_config(name, overrides)
    if workdir:
        return Workdir(workdir).config_here(overrides)
    raise InputError("Give --workdir, --config, or both.")
