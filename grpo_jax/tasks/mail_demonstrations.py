"""Episodes written by rule for the warm start, with real tool results."""

import random

from grpo_jax import seeds
from grpo_jax.tasks.mail_families import FACTS
from grpo_jax.tasks.mail_verifier import Reference
from grpo_jax.tasks.scripted import play
from grpo_jax.tasks.suite import DemonstrationKind
from grpo_jax.testing import calling
from grpo_jax.tools.email import UNKNOWN, parse_result
from grpo_jax.types import Environment, Message, Task, Trajectory

_WRONG_CALL_SHARE = 0.25
_READ_SHARE = 0.5


async def demonstrate(
    environment: Environment, task: Task, kind: DemonstrationKind, seed: int
) -> Trajectory:
    rng = random.Random(seeds.derive(seed, task.id, kind))

    def turn(number: int, result: str) -> Message | str:
        if kind == "correct":
            return _correct_step(task.reference, number)
        return _random_step(result, rng) if number else _first_call(task.reference["search"], rng)

    return await play(environment, task, turn)


def _correct_step(reference: Reference, turn: int) -> Message | str:
    source = reference["sources"][0]
    if turn == len(reference["tools"]):
        return f"{reference['answer']} [{source}]"
    return calling("read", id=int(source)) if turn else calling("search", **reference["search"])


def _first_call(search: dict[str, str], rng: random.Random) -> Message:
    """Sometimes the wrong tool, or a value in the wrong field."""
    if rng.random() >= _WRONG_CALL_SHARE:
        return calling("search", **search)
    if rng.random() < 0.5:
        return calling("read", id=rng.randint(1, 99))
    moved = next(iter(search))
    target = rng.choice([name for name in ("words", "sender", "recipient") if name not in search])
    return calling("search", **{target if k == moved else k: v for k, v in search.items()})


def _random_step(result: str, rng: random.Random) -> Message | str:
    """Knows nothing of the question: any mail of the result, and any of its fields."""
    mails = parse_result(result)
    if not mails:
        return UNKNOWN
    mail = rng.choice(mails)
    if "text" in mail:
        facts = (pattern.search(mail["text"]) for pattern in FACTS.values())
        values = [mail["to"], *(fact.group() for fact in facts if fact)]
    elif rng.random() < _READ_SHARE:
        return calling("read", id=int(mail["id"]))
    else:
        values = [mail["from"], mail["date"], mail["subject"]]
    return f"{rng.choice(values)} [{mail['id']}]"
