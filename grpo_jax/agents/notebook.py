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
        lesson, answer = (self._nearest(memory, task, kind) for kind in (_LESSON, _ANSWER))
        lines = [f"Note: {lesson.payload['text']}"] if lesson else []
        lines += [f"Earlier: {answer.query} -> {answer.payload['text']}"] if answer else []
        return [" ".join(line.split()) for line in lines]

    def recall(self, memory: Memory, task: Task) -> str:
        """The earlier answer that `read` shows, or "" if it shows none."""
        answer = self._nearest(memory, task, _ANSWER)
        return answer.payload["text"] if answer else ""

    def write(self, memory: Memory, task: Task, answer: str, lesson: str) -> None:
        for kind, text in ((_ANSWER, answer), (_LESSON, lesson)):
            if text:
                payload = {"format_version": _FORMAT_VERSION, "text": text}
                memory.add(Entry(_partition(task, kind), kind, task.prompt, payload, 1.0))

    def _nearest(self, memory: Memory, task: Task, kind: str) -> Entry | None:
        hits = memory.search(_partition(task, kind), kind, task.prompt, 1)
        return next((hit.entry for hit in hits if hit.similarity >= self.min_similarity), None)


def _partition(task: Task, kind: str) -> str:
    topic = f"agile/{task.context.get(TOPIC, '')}"
    context = seeds.derive(json.dumps(dict(task.context), sort_keys=True))
    return f"{topic}/{context:016x}" if kind == _ANSWER else topic
