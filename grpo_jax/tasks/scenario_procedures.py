"""What a scenario asks for, in three forms: words, code, and its effect on an office."""

import collections
import itertools
from dataclasses import dataclass

from grpo_jax.tools.incident_desk import MISSING, Snapshot
from grpo_jax.tools.office import Office

_VALUES_EACH = 4  # Of groups and of assignees: the commonest.
_MAILED = ("state", "priority", "group", "assignee", "category")
_RECIPIENTS = ("caller", "assignee", "sender")


@dataclass(frozen=True)
class Procedure:
    """Changes an incident, mails one of its fields, or does both in that order."""

    for_each: bool  # The target is a caller, and it applies to each of their open incidents.
    changed: str = ""  # "state" resolves it. "group" and "assignee" take `value`.
    value: str = ""
    mailed: str = ""
    recipient: str = ""  # A field, or "sender": whoever sent the mail with a given subject.

    def prompt(self, target: str, subject: str) -> str:
        steps = []
        if self.changed:
            is_resolve = self.changed == "state"
            steps.append("resolve it" if is_resolve else f"assign {self.changed} {self.value}")
        if self.mailed:
            to = f'the sender of "{subject}"' if self.needs_subject else f"its {self.recipient}"
            steps.append(f"send its {self.mailed} to {to}")
        which = "each incident of " if self.for_each else ""
        return f'For {which}"{target}", {" and ".join(steps)}.'

    @property
    def needs_subject(self) -> bool:
        return self.recipient == "sender"

    @property
    def changing_tools(self) -> list[str]:
        change = self.changed and ("resolve" if self.changed == "state" else "assign")
        return list(filter(None, [change, self.mailed and "send"]))

    @property
    def name(self) -> str:
        return "_".join([*self.changing_tools, "each" if self.for_each else "one"])

    def definition(self) -> str:
        target, subject = "caller" if self.for_each else "id", "subject"
        lines = self._lines(target, subject)
        return "\n  ".join([f"def {self._with_arguments(target, subject)}:", *lines])

    def call(self, target: str, subject: str) -> str:
        return self._with_arguments(_quoted(target), _quoted(subject))

    def script(self, target: str, subject: str) -> str:
        """The same, without a function."""
        return "\n".join(self._lines(_quoted(target), _quoted(subject)))

    def apply(self, office: Office, target: str, subject: str) -> bool:
        """Returns whether it makes a fair task: each change is one, and no value is missing."""
        is_fair = True
        for id in office.find(target) if self.for_each else [target]:
            if self.changed == "state":
                office.resolve(id)
            elif self.changed:
                is_fair &= office.get(id, self.changed) != self.value
                office.assign(id, **{self.changed: self.value})
            if self.mailed:
                to = (
                    office.sender(subject) if self.needs_subject else office.get(id, self.recipient)
                )
                text = office.get(id, self.mailed)
                is_fair &= MISSING not in (to, text)
                office.send(text, to)
        return is_fair

    def _with_arguments(self, target: str, subject: str) -> str:
        return (
            f"{self.name}({target}, {subject})" if self.needs_subject else f"{self.name}({target})"
        )

    def _lines(self, target: str, subject: str) -> list[str]:
        id, lines = "id" if self.for_each else target, []
        if self.changed == "state":
            lines.append(f"resolve({id})")
        elif self.changed:
            lines.append(f"assign({id}, {self.changed}={_quoted(self.value)})")
        if self.mailed:
            to = f"sender({subject})" if self.needs_subject else f'get({id}, "{self.recipient}")'
            lines.append(f'send(get({id}, "{self.mailed}"), {to})')
        if self.for_each:
            return [f"for id in find({target}):", *(f"  {line}" for line in lines)]
        return lines


def all_procedures(snapshot: Snapshot) -> list[Procedure]:
    changes = [("", ""), ("state", "")]
    for field in ("group", "assignee"):
        values = collections.Counter(getattr(h[-1], field) for h in snapshot.histories.values())
        del values[MISSING]
        changes += [(field, value) for value, _ in values.most_common(_VALUES_EACH)]
    mails = [
        ("", ""),
        *(pair for pair in itertools.product(_MAILED, _RECIPIENTS) if len({*pair}) > 1),
    ]
    return [
        Procedure(for_each, *change, *mail)
        for for_each, change, mail in itertools.product((False, True), changes, mails)
        if change[0] or mail[0]
    ]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
