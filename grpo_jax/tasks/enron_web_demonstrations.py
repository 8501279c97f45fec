"""A team's episodes written by rule for the warm start, with real tool results."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_jax import seeds
from grpo_jax.agents.coordinator import Coordinator
from grpo_jax.tasks.enron_web_families import FAMILIES
from grpo_jax.tasks.enron_web_team import COORDINATOR, EMAIL_AGENT, RENAMED, WEB_AGENT
from grpo_jax.tasks.enron_web_verifier import Reference
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.email import UNKNOWN, parse_result
from grpo_jax.tools.web import parse_hits, show_title
from grpo_jax.types import Environment, Message, Options, Task, Trajectory

_WRONG_ROUTE_SHARE = 0.25
_READ_SHARE = 0.5
_VALUE_KINDS = (
    re.compile(r"\d{4}-\d\d-\d\d|[A-Z][a-z]+ \d\d?, \d{4}|\d\d? [A-Z][a-z]+ \d{4}"),
    re.compile(r"(?<= )(?:19|20)\d\d(?= )"),
    re.compile(r"(?<=[a-z] )[A-Z][\w'-]+(?: [A-Z]\.)?(?: [A-Z][\w'-]+){1,2}"),
)


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    rng = random.Random(seeds.derive(seed, task.id, kind))
    is_correct = kind == "correct"
    is_lost = not is_correct and rng.random() < _WRONG_ROUTE_SHARE
    mistake = rng.choice(("web first", "wrong second step")) if is_lost else ""
    script = _Script(task, task.reference, is_correct, mistake, rng)
    parts = {COORDINATOR: script.coordinate, EMAIL_AGENT: script.mail, WEB_AGENT: script.web}

    def reply(messages: Sequence[Message]) -> Message | str:
        return parts[messages[0].content](messages)

    async with environment.open(task) as session:
        return await Coordinator(ScriptedModel(reply))(task.blind(), session, None, Options())


@dataclass(frozen=True)
class _Script:
    """Unless it `is_correct`, a specialist finds the topic but ignores what is asked about it."""

    task: Task
    reference: Reference
    is_correct: bool
    mistake: str
    rng: random.Random

    def coordinate(self, messages: Sequence[Message]) -> Message | str:
        asked = [call.name for message in messages for call in message.tool_calls]
        if not asked:
            first = "web" if self.mistake == "web first" else "mail"
            return calling(first, question=self.task.prompt)
        report = UNKNOWN if messages[-1].is_error else messages[-1].content
        is_renamed = report.startswith(RENAMED)
        goes_on = (report == UNKNOWN or is_renamed) != (self.mistake == "wrong second step")
        if asked == ["mail"] and goes_on:
            topic = self.reference["web_topic" if is_renamed else "topic"]
            return calling("web", question=self.reference["wording"].format(topic=topic))
        return UNKNOWN if report == UNKNOWN or is_renamed else f"{report} [{asked[-1]}]"

    def mail(self, messages: Sequence[Message]) -> Message | str:
        if messages[-1].role == "user":
            return calling("search", words=self.reference["topic"])
        hits = parse_result(messages[-1].content)
        hit = next((hit for hit in hits if hit["id"] == self.reference["mail"]), None)
        if hit is None:
            return UNKNOWN
        if self.reference["source"] == "both":
            renamed = f"{RENAMED} {self.reference['web_topic']}"
            is_noticed = self.is_correct or self.rng.random() >= _WRONG_ROUTE_SHARE
            return renamed if is_noticed else self.rng.choice([hit["from"], hit["date"]])
        if "text" in hit:
            return self._answer(hit["text"])
        in_text = FAMILIES[self.task.family].pattern is not None
        if in_text if self.is_correct else self.rng.random() < _READ_SHARE:
            return calling("read", id=int(hit["id"]))
        fields = [hit["from"], hit["date"]]
        return self.reference["answer"] if self.is_correct else self.rng.choice(fields)

    def web(self, messages: Sequence[Message]) -> Message | str:
        is_renamed = messages[1].content != self.task.prompt
        if messages[-1].role == "user":
            return calling("search", words=self.reference["web_topic" if is_renamed else "topic"])
        snippet = dict(parse_hits(messages[-1].content)).get(show_title(self.reference["page"]))
        return self._answer(snippet) if snippet and self.reference["page"] else UNKNOWN

    def _answer(self, text: str) -> str:
        if self.is_correct:
            return self.reference["answer"]
        kinds = [found for pattern in _VALUE_KINDS if (found := pattern.findall(text))]
        return self.rng.choice(self.rng.choice(kinds)) if kinds else " ".join(text.split()[:2])
