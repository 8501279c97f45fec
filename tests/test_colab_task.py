"""A random model calls no tool, so running the notebook cannot show that its rewards work."""

import json
from pathlib import Path

from grpo_jax.tasks.own import scoring
from grpo_jax.types import Conversation, Message, Task, ToolCall, Trajectory

NOTEBOOK = Path(__file__).parents[1] / "colabs/train_on_your_tools.ipynb"


def test_the_notebooks_rewards_pass_a_right_episode():
    sources = ("".join(cell["source"]) for cell in json.loads(NOTEBOOK.read_text())["cells"])
    written = next(source for source in sources if source.startswith("%%writefile"))
    exec(written.partition("\n")[2], defined := {})
    call = ToolCall("a", "to_metres", '{"amount": 2, "unit": "miles"}')
    said = (Message("assistant", "", (call,)), Message("tool", "3219", tool_call_id="a"))
    episode = Trajectory((Conversation(said),), "3219")
    task = Task("1", "How many metres are 2 miles?", reference="3219")
    assert scoring.verify(scoring.by_name(defined["REWARDS"]), task, episode).success
