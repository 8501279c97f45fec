"""Scores a scenario's task by the office's final state, whatever code led to it."""

from grpo_jax.agents.skill_trace import trace_of
from grpo_jax.tools.office import CHANGING, Office, World
from grpo_jax.types import Task, Trajectory, Verdict

_MOST_FOR_A_FAILURE = 0.5


def verify(world: World, task: Task, trajectory: Trajectory) -> Verdict:
    """The episode's office is gone, but a fresh one under the same calls ends the same way."""
    trace, office, reference = trace_of(trajectory), Office(world), task.reference
    changing = [(name, arguments) for name, arguments in trace.calls if name in CHANGING]
    for name, arguments in changing:
        getattr(office, name)(**{key: str(value) for key, value in arguments.items()})
    found, wanted = office.effects(), reference.effects
    is_finished = trajectory.status == "answered"
    success = is_finished and found == wanted
    overlap = (found & wanted).total() / (found | wanted).total() if is_finished else 0.0
    return Verdict(
        success,
        1.0 if success else _MOST_FOR_A_FAILURE * overlap,
        right_tools={name for name, _ in changing} == {*reference.procedure.changing_tools},
        measures={"skill_used": float(bool(trace.used)), "skill_saved": float(bool(trace.saved))},
    )
