"""Fine-tunes a model on a memory's successes, and promotes it only if it tests no worse.

The test is a fifth of the queries, without those that the starting weights were trained on. The old
and the new weights each write every turn of those episodes. A version is promoted if neither mean
success nor mean answer quality falls. The result gives n and an interval for each, since a small
test can pass a worse model by luck.
"""

import asyncio
import contextlib
import random
import statistics
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from grpo_jax.data.splits import TrainedTasks
from grpo_jax.memory.store import Store
from grpo_jax.models.decoder import Weights
from grpo_jax.reporting import intervals
from grpo_jax.reuse.adapter.templates import learn_rewording
from grpo_jax.runs import inputs
from grpo_jax.runs.distill_data import (
    DistillationExample,
    ExampleResult,
    attempt,
    judge_answers,
    read_distillation_data,
    select_tenants,
    tenant_key,
    tenants_in_weights,
)
from grpo_jax.runs.export import language_weights
from grpo_jax.runs.warm_start import fits, imitate, tokenized
from grpo_jax.runs.workdir import Workdir
from grpo_jax.training import builders, policy
from grpo_jax.training.checkpoint import Checkpoints, Progress
from grpo_jax.training.judges import Judges
from grpo_jax.types import InputError, Options, Task

_MIN_HELD_OUT = 10


class Versions:
    """Manages a folder of a model's versions.

    Each `versions/N` is a run's folder with a `promotion.json`, and `current` links to the one in
    use.
    """

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise InputError(f"Versions need a folder that can hold a link, unlike {path}.")
        self.path = Path(Workdir(path).path)
        self._link = self.path / "current"
        if self._link.exists() and not self._link.is_symlink():
            raise InputError(f"{self._link} is not a link to a version. Use another workdir.")

    @property
    def current(self) -> int | None:
        """Returns the version in use, or None if there is none yet."""
        return int(self._link.readlink().name) if self._link.is_symlink() else None

    def folder(self, version: int) -> Workdir:
        """Returns the run's folder of a version."""
        return Workdir(self.path / "versions" / str(version))

    def add(
        self, config: ConfigDict, given: inputs.Inputs, trainable: Weights, result: dict[str, Any]
    ) -> int:
        """Saves the weights as a new version, with its test's result, and returns its number."""
        names = (folder.name for folder in self.path.glob("versions/*"))
        version = max(map(int, filter(str.isdigit, names)), default=-1) + 1
        (folder := self.folder(version)).path.mkdir(parents=True)
        folder.write("config", {"config": config.to_dict()})
        given.write(folder)
        Checkpoints(folder.checkpoints).save(Progress(config.seed), trainable=trainable)
        folder.write("promotion", result)
        return version

    def promote(self, version: int) -> None:
        """Makes a version current in one rename, so that a reader finds the old or the new."""
        draft = self.path / "current.tmp"
        draft.unlink(missing_ok=True)
        draft.symlink_to(Path("versions") / str(version))
        draft.replace(self._link)

    def roll_back(self) -> int:
        """Makes the current version's parent current, and returns its number."""
        if self.current is None:
            raise InputError(f"{self.path} holds no versions.")
        with Workdir(self.path).locked():
            parent = (self.folder(self.current).read("promotion") or {}).get("parent")
            if parent is None:
                raise InputError(f"Version {self.current} is the first.")
            self.promote(parent)
        return parent


async def distill(
    config: ConfigDict,
    store: str | Path,
    workdir: str | Path,
    start: str | Path | None = None,
    *,
    partition: str | None = None,
    tenants: Collection[str] = (),
    mix_tenants: bool = False,
) -> dict[str, Any]:
    """Runs one round of distillation, and returns its test results and version numbers.

    Args:
      config: gives the model, the judge, and the training settings in `warm_start`.
      store: the memory's file, folder or PostgreSQL URL.
      workdir: the folder of versions. Training goes on from the current one.
      start: a run whose best weights become the first version, in place of the untrained model.
      partition: learn from this partition only.
      tenants: learn from these tenants only. A model may repeat what it learned to anyone, so by
        default the data and the weights must have only one.
      mix_tenants: each name in `tenants` also stands for those under it. With no names, all tenants
        are allowed.
    """
    if config.system.distributed:
        raise InputError("Distilling runs on one host. Set system.distributed=false.")
    with contextlib.closing(Store(store, create=False)) as opened:
        distillation_data = read_distillation_data(opened)
    versions = Versions(workdir)
    parent = versions.current
    if start and parent is not None:
        raise InputError(f"{workdir} already has a current version. Leave out --start.")
    source = Workdir(start) if start else None
    if parent is not None:
        source = versions.folder(parent)
    earlier = tenants_in_weights(source, distillation_data) if source else set()
    examples = select_tenants(distillation_data, earlier, partition, tenants, mix_tenants)
    random.Random(config.seed).shuffle(examples)

    models = inputs.models_for(source, config) if source else inputs.models_of(config, {}, workdir)
    loading = inputs.pinned(config, models)  # A Hub model keeps its revision.
    inherited = inputs.trained_tasks(source, loading)
    given = inputs.Inputs(models=models, inherited=inherited, trained=inherited)
    held_out = _held_out(examples, inherited, config.data.num_test)
    training = [example for example in examples if not example.is_held_out]

    policy.start_jax(config.system)
    plan = policy.plan(loading)
    chat = policy.chat_format(loading.model.name, config.model.call_syntax)
    tokenized_examples = [tokenized(chat, x.trajectory) for x in training]
    fitting = [x for x in tokenized_examples if fits(x, config.model.context)]
    if not fitting:
        raise InputError(f"No stored episode fits model.context={config.model.context}.")
    judge = Judges(loading).relative
    model = builders.build_model(loading, chat, plan)
    learner = builders.build_learner(loading, plan)
    rewording = learn_rewording(example.episode for example in examples)
    options = Options(config.agent.max_tokens, 0.0, thinking=config.agent.thinking)

    async def test(trainable: Weights) -> list[ExampleResult]:
        model.load(learner.frozen | trainable, 0)
        attempts = await asyncio.gather(*(attempt(model, x, options, rewording) for x in held_out))
        model.sampler.release()
        return attempts

    with Workdir(workdir).locked():
        if versions.current != parent:
            raise InputError(f"The current version in {workdir} has just changed. Run this again.")
        old = language_weights(source, plan) if source else policy.load_untrained(loading, plan)
        if versions.current is None:
            versions.promote(versions.add(config, given, old, {"tenants": sorted(earlier)}))
        before = await test(old)
        used = fitting[: config.data.num_train]
        new = imitate(config, learner, used, old, "SFT on the memory")
        after = await test(new)
        scores = await judge_answers(judge, held_out, before, after)
        successes = [
            (example.episode.query, a.success, b.success)
            for example, a, b in zip(held_out, before, after, strict=True)
        ]
        result: dict[str, Any] = {"success": _compare(successes)}
        if scores:  # Episodes that end at their calls have no answer to judge.
            result["answer_quality"] = _compare(scores)
        promoted = all(found["new"] >= found["old"] for found in result.values())
        result |= {"parent": versions.current, "promoted": promoted, "trained_on": len(used)}
        result["too_long"] = len(tokenized_examples) - len(fitting)
        learned = earlier | {tenant_key(example.tenant) for example in examples}
        given = replace(given, trained=inherited | TrainedTasks.of(_as_tasks(training)))
        version = versions.add(config, given, new, result | {"tenants": sorted(learned)})
        if promoted:
            versions.promote(version)
    return result | {"version": version, "current": versions.current}


def _as_tasks(examples: Sequence[DistillationExample]) -> list[Task]:
    return [Task("", example.episode.query) for example in examples]


def _held_out(
    examples: Sequence[DistillationExample], trained: TrainedTasks, count: int
) -> list[DistillationExample]:
    """Returns the examples to test on, without those that the starting weights were trained on."""
    known = trained.among(_as_tasks(examples))
    fresh = [x for x, is_known in zip(examples, known, strict=True) if not is_known]
    held_out = [example for example in fresh if example.is_held_out][:count]
    if len(held_out) < min(_MIN_HELD_OUT, count):
        message = f"The memory has too few queries that succeeded to test on: {len(examples)}."
        if any(known):
            message += (
                f" The starting weights were trained on {sum(known)} of them. Collect more, or"
                " begin in another --workdir without --start."
            )
        raise InputError(message)
    return held_out


def _compare(pairs: Sequence[tuple[str, float, float]]) -> dict[str, Any]:
    """Compares old and new scores. A query that is in several partitions is one cluster."""
    queries, old, new = zip(*pairs, strict=True)
    _, *interval = intervals.paired_difference(new, old, clusters=queries)
    means = {"old": statistics.fmean(old), "new": statistics.fmean(new)}
    return {"n": len(pairs), **means, "difference_interval": interval}
