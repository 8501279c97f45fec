"""What an advised agent keeps in memory: the expert's answers, and its own lessons from them."""

import json
from dataclasses import dataclass

from grpo_jax import seeds
from grpo_jax.types import Entry, Memory, Task

TOPIC = "topic"  # The key in a task's context of its field, such as a category of products.

_ANSWER, _LESSON = "advice", "lesson"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Notebook:
    """An answer holds in its own context, such as one product, and a lesson in a whole topic."""

    min_similarity: float

    def read(self, memory: Memory, task: Task) -> list[str]:
        """The lesson and the answer from the nearest questions, if those are near enough."""

        def nearest(kind: str) -> list[Entry]:
            hits = memory.search(_partition(task, kind), kind, task.prompt, 1)
            return [hit.entry for hit in hits if hit.similarity >= self.min_similarity]

        lessons = [f"Note: {entry.payload['text']}" for entry in nearest(_LESSON)]
        answers = [f"Earlier: {e.query} -> {e.payload['text']}" for e in nearest(_ANSWER)]
        return [" ".join(line.split()) for line in lessons + answers]

    def write(self, memory: Memory, task: Task, answer: str, lesson: str) -> None:
        for kind, text in ((_ANSWER, answer), (_LESSON, lesson)):
            if text:
                payload = {"format_version": _FORMAT_VERSION, "text": text}
                memory.add(Entry(_partition(task, kind), kind, task.prompt, payload, 1.0))


def _partition(task: Task, kind: str) -> str:
    topic = f"agile/{task.context.get(TOPIC, '')}"
    context = seeds.derive(json.dumps(dict(task.context), sort_keys=True))
    return f"{topic}/{context:016x}" if kind == _ANSWER else topic
