"""Scores a team's answer and its choice of source, with part credit for each agent's share."""

import re
import statistics
from typing import Literal, TypedDict

from grpo_jax.models.call_syntax import json_object
from grpo_jax.tasks.enron_web_families import FAMILIES
from grpo_jax.tasks.enron_web_team import EMAIL_AGENT, RENAMED, WEB_AGENT
from grpo_jax.tasks.mail_verifier import normalise
from grpo_jax.tools.email import UNKNOWN, parse_result
from grpo_jax.tools.email_index import split_words
from grpo_jax.tools.web import parse_hits, show_title
from grpo_jax.types import Task, Trajectory, Verdict

Source = Literal["mail", "web", "both", "none"]

_DETOUR = 0.8
_ALL_STEPS = 0.6
_CITATION = re.compile(r"\[\s*(mail|web)\s*]", re.I)
_CITED: dict[Source, set[str]] = {"mail": {"mail"}, "web": {"web"}, "both": {"web"}, "none": set()}


class Reference(TypedDict):
    """`Task.reference` of a question for the team. Plain JSON."""

    source: Source
    answer: str
    topic: str
    web_topic: str  # The new name, where the mail gives one.
    wording: str  # The question, with `{topic}` left open.
    mail: str  # The id of the mail with the answer or the new name, or "".
    page: str  # The title of the page with the answer, or "".


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    reference: Reference = task.reference
    source, family = reference["source"], FAMILIES[task.family]
    mail, web = (_Work(trajectory, role, family.field) for role in (EMAIL_AGENT, WEB_AGENT))

    # What shows that a source has the answer, or lacks it.
    if reference["mail"]:
        evidence = [any(hit["id"] == reference["mail"] for hit in mail.mails)]
    else:
        evidence = [mail.searched_for(reference["topic"], task.prompt)]
    if reference["page"]:
        evidence.append(show_title(reference["page"]) in web.titles)
    elif source == "none":
        evidence.append(web.searched_for(reference["topic"], task.prompt))

    coordinator = trajectory.conversations[0].messages
    asked = list(dict.fromkeys(call.name for turn in coordinator for call in turn.tool_calls))
    is_routed = asked == (["mail"] if source == "mail" else ["mail", "web"])
    answer = normalise(family.field, _CITATION.sub("", trajectory.answer))
    cited = {name.lower() for name in _CITATION.findall(trajectory.answer)}
    gave_up = answer == normalise(family.field, UNKNOWN)
    is_attributed = bool(answer) and cited == _CITED[source] and gave_up == (source == "none")
    right_source = is_routed and is_attributed and all(evidence)

    if trajectory.status != "answered":
        return Verdict(False, 0.0, is_routed, {"right_source": 0.0})
    measures = {"right_source": float(right_source)}
    is_grounded = evidence[-1] if source == "web" else all(evidence)
    if is_attributed and is_grounded and answer == normalise(family.field, reference["answer"]):
        return Verdict(True, 1.0 if right_source else _DETOUR, is_routed, measures)

    expected = {"mail": reference["answer"], "both": f"{RENAMED} {reference['web_topic']}"}
    steps = [*evidence, evidence[0] and mail.reported(expected.get(source, UNKNOWN))]
    if source != "mail":
        steps.append(evidence[1] and web.reported(reference["answer"]))
    elif family.pattern:  # The answer is in the text, which a search does not show.
        steps.append(any(hit["id"] == reference["mail"] and "text" in hit for hit in mail.mails))
    steps += [is_routed, right_source]
    return Verdict(False, round(_ALL_STEPS * statistics.fmean(steps), 3), is_routed, measures)


class _Work:
    """What one specialist did, over all of its conversations."""

    def __init__(self, trajectory: Trajectory, instructions: str, field: str) -> None:
        self._field = field
        self._queries: list[set[str]] = []
        self._reports: set[str] = set()
        self.mails: list[dict[str, str]] = []
        self.titles: set[str] = set()
        for conversation in trajectory.conversations[1:]:
            if conversation.messages[0].content != instructions:
                continue
            calls = [call for turn in conversation.messages for call in turn.tool_calls]
            results = [message for message in conversation.messages if message.role == "tool"]
            for call, result in zip(calls, results, strict=False):  # A cut-off turn has none.
                if not result.is_error:
                    self._note(json_object(call.arguments) or {}, result.content)
            if (last := conversation.messages[-1]).role == "assistant" and not last.truncated:
                self._reports.add(normalise(field, last.content))

    def _note(self, arguments: dict[str, object], result: str) -> None:
        self.mails += parse_result(result)
        self.titles.update(title for title, _ in parse_hits(result))
        # A filter or a later page could hide the topic, so finding nothing there shows nothing.
        if {name for name, value in arguments.items() if value not in ("", 1)} == {"words"}:
            self._queries.append(set(split_words(str(arguments["words"]))))

    def searched_for(self, topic: str, question: str) -> bool:
        """With a word from elsewhere, a search could not have found the topic anyway."""
        least, most = set(split_words(topic)), set(split_words(question))
        return any(least <= query <= most for query in self._queries)

    def reported(self, answer: str) -> bool:
        return normalise(self._field, answer) in self._reports
