"""The settings of memento. `optimizer` and `grpo.updates_per_batch` are those of its Q-function."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def defaults() -> ConfigDict:
    memento = ConfigDict()
    memento.planner = _model()  # Without a model, `model.name`.
    memento.executor = _model()  # Without a model, the planner's.
    memento.servers = ""  # MCP servers, each a URL or a command, with semicolons between them.
    memento.cycles = 3  # The most plans for one task.
    memento.max_subtasks = 4  # In one plan.
    memento.executor_turns = 4  # For one subtask. With 1, the planner gets the tool's own result.
    memento.examples = 0  # Demonstrations of training tasks that open every prompt.

    memento.cases = 4  # K: how many the planner is shown.
    memento.retrieval = "learned"  # Or "cosine". The Q-function is trained under both.
    memento.candidates = 16  # The nearest cases, among which Q chooses.
    memento.show_failures = True  # They are stored in any case.
    # Of answers given without any step. None shows one only where guessing has been reliable.
    memento.keep_guesses = placeholder(bool)
    memento.case_chars = 120  # Of each result in a case that is shown.

    memento.objective = "cross_entropy"  # Or "soft_q".
    memento.alpha = 0.05  # In training, cases are drawn from softmax(Q / alpha).
    memento.gamma = 0.5  # Of "soft_q".
    memento.replay = 1024  # The latest episodes, which Q is trained on.
    return memento


def _model() -> ConfigDict:
    """`base_url` is an OpenAI-compatible endpoint. Empty runs the model here."""
    return ConfigDict({"model": "", "base_url": "", "api_key_env": ""})
