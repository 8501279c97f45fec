"""The team's prompts, its families of questions, their reward, and their demonstrations.

No wording depends on where its answer lies. An answer is the value alone, then [mail] or [web]. An
episode has the right source (`right_source`) if all three of these hold, whatever value it gives.
`right_tools` is the first alone.

    1. The coordinator asked the mail first, and the web if and only if the mail lacks the answer.
    2. The tools showed each needed document. Where a source has none, a search there held all of
       the topic's words, and none from outside the question.
    3. The answer cites the place that holds it, and gives up only if there is none.

Success is the right value, cited, from a document that was shown, or rightly giving up after
searching both. It earns 1 with the right source, and otherwise 0.8. An unfinished episode earns 0.
Any other earns 0.6 times its share of the steps: each needed search and read, each specialist's
right report, rule 1, and the right source.
"""

import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from grpo_jax import seeds
from grpo_jax.agents.coordinator import Coordinator, Specialist, Team
from grpo_jax.models.call_syntax import json_object
from grpo_jax.tasks.enron.mailbox import UNKNOWN, MailTools, parse_result
from grpo_jax.tasks.enron.scoring import normalise
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.text import split_words
from grpo_jax.tools.web import WebTools, parse_hits, show_title
from grpo_jax.types import Environment, Message, Options, Task, Trajectory, Verdict

RENAMED = "now called"
COORDINATOR = (
    "Ask mail first. If it has no answer, ask web, by the new name if there is one. "
    f"Reply: answer [mail], answer [web], or {UNKNOWN}"
)
EMAIL_AGENT = f"Search the mail. Reply: the answer, {RENAMED} NAME, or {UNKNOWN}"
WEB_AGENT = f"Search the web. Reply: the answer, or {UNKNOWN}"

_DAY = r"[A-Z][a-z]+ \d\d?, \d{4}|\d\d? [A-Z][a-z]+ \d{4}"
_NAME = r"[A-Z][\w'-]+(?: [A-Z]\.)?(?: [A-Z][\w'-]+){1,2}"
_LAST_OF_ITS_LIST = r"(?![\w'-]|,? [A-Z&]|,? and [A-Z])"
_IS_A = r"[^.]*?\b(?:is|was) an? "  # Within the first sentence, so that the title is its subject.
_IS_A_FILM = rf"{_IS_A}[^.]*?\bfilm\b"

Source = Literal["mail", "web", "both", "none"]

_REWARD_WITH_DETOUR = 0.8
_CREDIT_FOR_STEPS = 0.6
_CITATION = re.compile(r"\[\s*(mail|web)\s*]", re.I)
_CITED: dict[Source, set[str]] = {"mail": {"mail"}, "web": {"web"}, "both": {"web"}, "none": set()}

# For "format" demonstrations.
_WRONG_ROUTE_SHARE = 0.25
_READ_SHARE = 0.5
_VALUE_KINDS = (
    re.compile(rf"\d{{4}}-\d\d-\d\d|{_DAY}"),
    re.compile(r"(?<= )(?:19|20)\d\d(?= )"),
    re.compile(rf"(?<=[a-z] ){_NAME}"),
)


def team(mail: MailTools, web: WebTools) -> Team:
    """Returns the environment in which a coordinator can ask the email agent and the web agent."""
    specialists = (
        Specialist("mail", "Ask the email agent.", mail.environment(EMAIL_AGENT)),
        Specialist("web", "Ask the web agent.", web.environment(WEB_AGENT)),
    )
    return Team(COORDINATOR, specialists)


WORDINGS = {
    "author": (
        "Who wrote the memo on {topic}?",
        "Who is the author of the {topic} memo?",
        "Name the writer of the memo about {topic}.",
        "Who is the memo on {topic} by?",
    ),
    "date": (
        "When was the memo on {topic} written?",
        "What is the date of the {topic} memo?",
        "Find the date of the memo about {topic}.",
        "How is the memo on {topic} dated?",
    ),
    "birth": (
        "When was {topic} born?",
        "What is the birth date of {topic}?",
        "On what day was {topic} born?",
        "Find the date of birth of {topic}.",
    ),
    "director": (
        "Who directed {topic}?",
        "Who is the director of {topic}?",
        "Name the director of {topic}.",
        "Who was {topic} directed by?",
    ),
    "year": (
        "In what year did {topic} come out?",
        "What is the year of {topic}?",
        "Which year is {topic} from?",
        "Find the release year of {topic}.",
    ),
}
# Where a paragraph's text has each family's answer. That of the others is in a mail's header.
IN_TEXT = {
    "birth": re.compile(rf"[^()]*\([^()]*\bborn ({_DAY})\)"),
    "director": re.compile(rf"{_IS_A_FILM}[^.]*? directed by ({_NAME}){_LAST_OF_ITS_LIST}"),
    "year": re.compile(rf"{_IS_A}((?:19|20)\d\d) [^.]*?\b(?:film|novel|album|song|game|book)\b"),
}
_DATED = ("date", "birth", "year")  # Their answers are compared as dates, and the others' as names.


class TeamReference(TypedDict):
    """The `Task.reference` of a question for the team, as plain JSON."""

    source: Source
    answer: str
    topic: str
    web_topic: str  # The new name, where the mail gives one.
    wording: str  # The question, with `{topic}` left open.
    mail: str  # The id of the mail with the answer or the new name, or "".
    page: str  # The title of the page with the answer, or "".


def verify(task: Task, trajectory: Trajectory) -> Verdict:
    """Scores the team's answer and choice of source, as this module's docstring says."""
    reference: TeamReference = task.reference
    source, field = reference["source"], "date" if task.family in _DATED else "from"
    mail, web = (_Work(trajectory, role, field) for role in (EMAIL_AGENT, WEB_AGENT))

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
    answer = normalise(field, _CITATION.sub("", trajectory.answer))
    cited = {name.lower() for name in _CITATION.findall(trajectory.answer)}
    gave_up = answer == normalise(field, UNKNOWN)
    is_attributed = bool(answer) and cited == _CITED[source] and gave_up == (source == "none")
    right_source = is_routed and is_attributed and all(evidence)

    if trajectory.status != "answered":
        return Verdict(False, 0.0, is_routed, {"right_source": 0.0})
    measures = {"right_source": float(right_source)}
    is_grounded = evidence[-1] if source == "web" else all(evidence)
    if is_attributed and is_grounded and answer == normalise(field, reference["answer"]):
        return Verdict(True, 1.0 if right_source else _REWARD_WITH_DETOUR, is_routed, measures)

    expected = {"mail": reference["answer"], "both": f"{RENAMED} {reference['web_topic']}"}
    steps = [*evidence, evidence[0] and mail.reported(expected.get(source, UNKNOWN))]
    if source != "mail":
        steps.append(evidence[1] and web.reported(reference["answer"]))
    elif task.family in IN_TEXT:  # A search does not show the text.
        steps.append(any(hit["id"] == reference["mail"] and "text" in hit for hit in mail.mails))
    steps += [is_routed, right_source]
    return Verdict(
        False, round(_CREDIT_FOR_STEPS * statistics.fmean(steps), 3), is_routed, measures
    )


class _Work:
    """The searches, results and reports of one specialist, over all of its conversations."""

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
        """Returns whether a search had all of the topic's words, and only the question's."""
        needed, allowed = set(split_words(topic)), set(split_words(question))
        return any(needed <= query <= allowed for query in self._queries)

    def reported(self, answer: str) -> bool:
        return normalise(self._field, answer) in self._reports


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    """Returns a team's episode written by rule, with real tool results.

    A "correct" one solves the question. Of "format" ones, a quarter ask the wrong agent or stop at
    the wrong time, and the specialists find the topic but report a random name, date or year.
    """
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
    """The turns of all three agents. Unless `is_correct`, they ignore what is asked."""

    task: Task
    reference: TeamReference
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
        in_text = self.task.family in IN_TEXT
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
