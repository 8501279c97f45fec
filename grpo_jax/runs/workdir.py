"""Manages a run's folder: its JSON files, its local mirror, and the lock on it.

A workdir may be in a bucket or on a mounted drive, where SQLite and file locks do not work. Its
checkpoints go straight there. The memory, metrics and trajectories are written to a temporary local
folder, and copied over before each checkpoint. In place of a lock, such a workdir has a lease. A
dead process's lease clears at once on its own host, and within two minutes elsewhere.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from etils import epath
from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from grpo_jax import references, registry
from grpo_jax.memory.location import FILE_IN_FOLDER
from grpo_jax.memory.sqlite import copy_store, create_private
from grpo_jax.records import reading
from grpo_jax.runs.config import changed_fields, fields, from_fields, load_config, overridden
from grpo_jax.text import masked
from grpo_jax.types import InputError, os_errors_as

_FORMAT_VERSION = 2
_UNCHANGED_FORMATS = {"sweep": 1}
_FREE_ON_RESUME = re.compile(
    r"(system|remote)\..*|.*\.(base_url|api_key_env)|data\.search_url|grpo\.stop_without_gradient"
    r"|sandbox\.(concurrency|max_open|allow_unisolated)"
)
# Such an address may move. But to have one or not decides which model or tools a run has.
_MODEL_SERVERS = re.compile(r"\w+\.\w+\.base_url")
_EARLIER_SUMMARY = re.compile(r"(summary_step_(\d+)(_\d+)?)\.json")
_MOUNTED = ("fuse", "nfs", "cifs", "smb", "lustre", "gpfs", "ceph")
_LOCAL_FUSE = ("fuseblk", "fuse.fuse-overlayfs")
_RENEWAL_SECONDS = 20
_LEASE_SECONDS = 120
_SETTLING_SECONDS = 1.0  # The wait for another process that also found no lease to write its own.

_log = logging.getLogger(__name__)


class Busy(InputError):
    """Reports that another process is working in a folder."""


class Workdir:
    """Reads and writes the folder of a run or a sweep, which may be local or remote."""

    def __init__(self, path: epath.PathLike) -> None:
        scheme, is_url, _ = str(path).partition("://")
        if is_url and scheme != "gs":
            raise InputError(
                f"A workdir is a folder or starts with gs://, unlike {masked(str(path))}."
            )
        self.path = epath.Path(path if is_url else Path(path).expanduser())
        try:
            is_file = self.path.exists() and not self.path.is_dir()
        except Exception as error:  # A bucket's failures share no base class.
            raise InputError(f"Cannot reach the workdir {self.path}: {error}") from None
        if is_file:
            raise InputError(f"The workdir {self.path} is a file, not a folder.")
        self.checkpoints = self.path / "checkpoints"
        self._published: dict[Path, tuple[int, int]] = {}  # Each mirrored file's time and size.

    @functools.cached_property
    def local(self) -> Path:
        """Returns the folder to write in: the workdir, or a temporary mirror of a remote one."""
        if not _is_remote(self.path):
            return Path(self.path)
        self._mirror = tempfile.TemporaryDirectory(prefix="grpo_jax_")
        for name in (FILE_IN_FOLDER, "metrics.jsonl"):
            if (self.path / name).exists():
                _copy(self.path / name, epath.Path(self._mirror.name) / name)
        return Path(self._mirror.name)

    @property
    def memory(self) -> Path:
        """Returns the local path of the run's memory store."""
        return self.local / FILE_IN_FOLDER

    def publish(self) -> None:
        """Copies what has changed in the mirror to a remote workdir. Each file arrives whole."""
        if self.local == Path(self.path):
            return
        for file in filter(Path.is_file, sorted(self.local.rglob("*"))):
            target, status = self.path / file.relative_to(self.local), file.stat()
            if file.suffix == ".sqlite":  # Its latest writes may lie in the files beside it.
                with tempfile.TemporaryDirectory() as folder:
                    copy_store(file, Path(folder) / file.name)
                    _copy(epath.Path(folder) / file.name, target)
            elif not file.suffix.startswith(".sqlite-"):
                if self._published.get(file) != (status.st_mtime_ns, status.st_size):
                    _copy(epath.Path(file), target)
                self._published[file] = (status.st_mtime_ns, status.st_size)

    def create(self) -> None:
        """Makes the folder, if it does not exist."""
        with os_errors_as(f"Cannot make the workdir {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other processes out during the block, or raises `Busy`."""
        self.create()
        claim = _leased(self.path) if _is_remote(self.path) else FileLock(self.path / ".lock", 0)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(claim)
            except Timeout:
                raise Busy(f"Another process is working in {self.path}.") from None
            except OSError as error:
                raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None
            yield

    def require_free(self) -> None:
        """Raises `Busy` if another process is working in the folder."""
        if any((self.path / name).exists() for name in (".lock", ".lease")):
            with self.locked():
                pass

    def require_unused(self) -> None:
        """Refuses a folder in which a new run would overwrite other files or an old result."""
        self.read("config")
        if self.read("sweep"):
            raise InputError(f"{self.path} holds a sweep. Use another workdir.")
        if self.read("summary"):
            raise InputError(
                f"{self.path} holds the results of a run whose checkpoints are gone. "
                "Use another workdir."
            )

    def holds_run(self) -> bool:
        """Returns whether the folder holds a complete checkpoint."""
        steps = (step for step in listing(self.checkpoints) if step.name.isdigit())
        if "://" in str(self.path):  # A bucket cannot rename a folder, so Orbax marks a whole one.
            return any((step / "commit_success.txt").exists() for step in steps)
        return any(steps)

    def has_saved(self) -> bool:
        """Returns whether the folder holds a config, with a checkpoint or a summary."""
        has_result = self.holds_run() or (self.path / "summary.json").exists()
        return has_result and (self.path / "config.json").exists()

    def config(self, overrides: dict[str, Any] | None = None) -> ConfigDict:
        """Returns the run's config with these overrides. Refuses a folder without a checkpoint."""
        if not self.holds_run():
            raise InputError(f"{self.path} holds no run: it needs config.json and a checkpoint.")
        return from_fields(self._stored_fields(), overrides or {})

    def stored_config(self) -> ConfigDict:
        """Returns the config for showing, masked even where format 1 stored a secret."""
        return from_fields(all_masked(self._stored_fields()))

    def _stored_fields(self) -> dict[str, Any]:
        file = self.path / "config.json"
        if (stored := self.read("config")) is None:
            raise InputError(f"{self.path} holds no run: it has no config.json.")
        # A stored config has the fields of every method, and one may have been removed since.
        known = fields(from_fields({}))
        values = fields(stored["config"])
        values = {k: v for k, v in values.items() if k in known or k.startswith("extra.")}
        if json.loads(file.read_bytes())["format_version"] == 1:
            # It stored the default name, which would now count as the user's choice of that key.
            keys = [name for name in values if name.endswith(".api_key_env")]
            values |= {name: "" for name in keys if values[name] == "OPENAI_API_KEY"}
        return values

    def without_secrets(self, text: str) -> str:
        """Masks the URLs that format 1 spelled out in the name of this sweep cell's folder."""
        values = self._stored_fields().values() if (self.path / "config.json").exists() else ()
        for value in (value for value in values if isinstance(value, str)):
            text = text.replace(folder_name(value), folder_name(masked(value)))
        return text

    def config_here(self, overrides: dict[str, Any]) -> ConfigDict:
        """Returns the run's config for this machine's devices, whatever mesh the run had."""
        mesh = {"system.mesh.data": -1, "system.mesh.fsdp": 1, "system.mesh.tensor": 1}
        return self.config(mesh | {"system.distributed": False} | overrides)

    def carried_over(self, config: ConfigDict) -> ConfigDict:
        """Returns a checked copy of `config`, in which an unset sticky field is the run's own.

        So is `model.dtype` if it is "auto", since a run that named its dtype must keep it.
        """
        names = [name for name in registry.listed("sticky_fields") if config[name] is None]
        names += ["model.dtype"] * (config.model.dtype == "auto")
        is_kept = names and self.has_saved()
        return overridden(config, {name: self.stored_config()[name] for name in names if is_kept})

    def require_same(self, config: ConfigDict) -> None:
        """Refuses settings that would change a run's results. More steps only extend it."""
        before = fields(self.stored_config())
        before["grpo.steps"] = max(before["grpo.steps"], config.grpo.steps)
        now = all_masked(fields(config))

        def may_change(name: str) -> bool:
            if name.startswith("extra."):
                return False
            is_mcp = name in ("data.mcp", "data.openenv", *registry.listed("mcp_fields"))
            if is_mcp or _MODEL_SERVERS.fullmatch(name):
                return bool(now[name]) == bool(before[name])
            return bool(_FREE_ON_RESUME.fullmatch(name))

        names = sorted(itertools.filterfalse(may_change, changed_fields(before, now)))

        def shown(values: dict[str, Any], name: str) -> str:
            return repr(values[name]) if name in values else "unset"

        changes = [f"{x} was {shown(before, x)}, and is now {shown(now, x)}" for x in names]
        were = [*(before.get(x) for x in names), *before["grpo.stages"] * ("grpo.stages" in names)]
        if any(map(references.is_object, were)):
            changes.append("an object must be passed again, with the source that inputs.json has")
        if changes:
            raise InputError(
                f"{self.path} holds a run with another config: {'; '.join(changes)}. "
                "Use the same config to resume it, as `train` does without --config, or another "
                "workdir. To branch from its weights, add --config.warm_start.run."
            )

    def require_same_shapes(self, config: ConfigDict) -> None:
        """Refuses settings under which the run's trainable weights would mean something else."""
        trained = self.config()
        old, new = registry.method_of(trained), registry.method_of(config)
        # Methods that train the language model can take each other's weights.
        names = [] if old.trains_model and new.trains_model else ["method"]
        for name in (*names, *old.weight_fields):
            if config[name] != trained[name]:
                raise InputError(f"{self.path} was trained with {name}={trained[name]}.")
        if (config.grpo.variant == "ppo") != (trained.grpo.variant == "ppo"):  # The value head.
            raise InputError(f"{self.path} was trained with grpo.variant={trained.grpo.variant}.")

    def read(self, name: str) -> dict[str, Any] | None:
        """Returns the content of `NAME.json`, or None if there is no such file."""
        file = self.path / f"{name}.json"
        if not file.exists():
            return None
        with reading(file, file.read_bytes(), _FORMAT_VERSION) as stored:
            return stored

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Writes `NAME.json` whole or not at all, with the secrets of any URL in it masked."""
        stored = {"format_version": _UNCHANGED_FORMATS.get(name, _FORMAT_VERSION), **content}
        with os_errors_as(f"Cannot write in {self.path}"):
            _write_whole(self.path / f"{name}.json", all_masked(stored))

    def reopen(self) -> None:
        """Sets a finished result aside, under the step at which it ended, before the run goes on.

        The summary moves last, so a crash leaves a finished run.
        """
        step = self.stored_config().grpo.steps
        labels = (f"step_{step}" + (f"_{n}" if n > 1 else "") for n in itertools.count(1))
        label = next(x for x in labels if not (self.path / f"summary_{x}.json").exists())
        trajectories = self.path / "trajectories"
        for file in listing(trajectories):
            if file.name.startswith("test_") and file.suffix in (".txt", ".jsonl"):
                (trajectories / f"finished_{label}").mkdir(exist_ok=True)
                file.copy(trajectories / f"finished_{label}" / file.name, overwrite=True)
        if (plot := self.path / "summary.png").exists():
            plot.copy(self.path / f"summary_{label}.png", overwrite=True)
        (self.path / "summary.json").replace(self.path / f"summary_{label}.json")

    def earlier_results(self) -> list[tuple[int, int]]:
        """Returns the last step and the best step of each result that was set aside, in order."""
        names = filter(None, (_EARLIER_SUMMARY.fullmatch(file.name) for file in listing(self.path)))
        summaries = ((int(name[2]), self.read(name[1]) or {}) for name in names)
        return sorted((last, summary.get("best_step", last)) for last, summary in summaries)


def all_masked(data: Any) -> Any:
    """Returns JSON data with the secrets of every URL in it masked."""
    if isinstance(data, dict):
        return {key: all_masked(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map(all_masked, data))
    return masked(data) if isinstance(data, str) else data


def folder_name(text: str) -> str:
    """Returns `text` with `_` in place of each character that a folder's name should not hold."""
    return re.sub(r"[^\w.,=+-]", "_", text)


def local_path(path: str | Path) -> Path:
    """Returns `path`, but refuses a URL, which `Path` would take for a folder named `gs:`."""
    if "://" in str(path):
        raise InputError(f"Give a path on this machine, not {masked(str(path))}.")
    return Path(path).expanduser()


def choose_config(name: str | None, workdir: str | None, overrides: dict[str, Any]) -> ConfigDict:
    """Returns the named config, or else the run's, with these overrides."""
    if name:
        return load_config(name, overrides)
    if workdir:
        return Workdir(workdir).config_here(overrides)
    raise InputError("Give --workdir, --config, or both.")


def listing(folder: epath.Path) -> list[epath.Path]:
    """Returns what is in `folder`, if it exists. `glob` would read brackets in its name."""
    return sorted(folder.iterdir()) if folder.is_dir() else []


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[None]:
    """Holds a lease on a remote folder: a file with this process's name, renewed regularly."""
    file, ended = folder / ".lease", threading.Event()
    me = {"host": socket.gethostname(), "pid": os.getpid()}

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            try:
                _write_whole(file, me | {"time": time.time()})
            except OSError as error:
                _log.warning("The lease on %s could not be renewed: %s", folder, error)

    holder = _holder(file)
    if holder is None:
        _write_whole(file, me | {"time": time.time()})
        time.sleep(_SETTLING_SECONDS)
        holder = _holder(file)  # Of two that started together, the later one's name stands.
        holder = None if holder == me else holder
    if holder:
        raise Busy(
            f"Another process is working in {folder}: {holder['pid']} on {holder['host']}."
            f" If it has died, its lease ends within {_LEASE_SECONDS} seconds."
        )
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        file.unlink(missing_ok=True)


def _holder(file: epath.Path) -> dict[str, Any] | None:
    """Returns the host and pid in a lease, unless it has expired or its process is dead."""
    try:
        lease = json.loads(file.read_text())
        is_dead = lease["host"] == socket.gethostname() and not psutil.pid_exists(lease["pid"])
        return None if is_dead or time.time() > lease.pop("time") + _LEASE_SECONDS else lease
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _is_remote(path: epath.Path) -> bool:
    if "://" in str(path):
        return True
    real = Path(path).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind.startswith(_MOUNTED) and kind not in _LOCAL_FUSE


def _write_whole(file: epath.Path, data: Any) -> None:
    """Replaces a JSON file in one rename. Several processes may write it at once."""
    draft = file.with_suffix(f".{uuid.uuid4().hex}.tmp")
    draft.write_text(json.dumps(data) + "\n")
    draft.replace(file)


def _copy(source: epath.Path, target: epath.Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.parent / f"{target.name}.tmp"
    if target.suffix == ".sqlite" and "://" not in str(target):
        draft.unlink(missing_ok=True)
        create_private(Path(draft))
    with source.open("rb") as read, draft.open("wb") as written:
        shutil.copyfileobj(read, written)
    draft.replace(target)
