"""Each notebook runs in a real kernel, at smoke size."""

from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.remote import remote_model

pytestmark = pytest.mark.slow

COLABS = Path(__file__).parents[1] / "colabs"


def printed_by(name, folder, monkeypatch, **environment):
    for variable, value in {"GRPO_JAX_SMOKE": "1", "HF_HUB_OFFLINE": "1", **environment}.items():
        monkeypatch.setenv(variable, value)
    notebook = nbformat.read(COLABS / f"{name}.ipynb", 4)
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def test_training_on_ones_own_tools(tmp_path, monkeypatch):
    assert "Step 1 had a mean reward" in printed_by("train_on_your_tools", tmp_path, monkeypatch)
    assert "How many metres" in (tmp_path / "runs/metres/trajectories/test_final.txt").read_text()


def test_comparing_ablations(tmp_path, monkeypatch):
    printed_by("compare_ablations", tmp_path, monkeypatch)
    assert "| dr_grpo | gain | 1 | 4 |" in (tmp_path / "report.md").read_text()


def test_a_memory_in_front_of_an_api(tmp_path, monkeypatch):
    def reply(messages):
        if messages[-1]["role"] == "tool":
            return f"It is {messages[-1]['content']}."
        function = {"name": "order_status", "arguments": '{"id": "A17"}'}
        return {"tool_calls": [{"id": "c", "type": "function", "function": function}]}

    with remote_model(reply) as server:
        provider = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "k", "no_proxy": "127.0.0.1"}
        lines = printed_by("memory_in_front_of_an_api", tmp_path, monkeypatch, **provider)
    actions = [line.split()[0] for line in lines.splitlines()[:3]]
    assert actions == ["regenerate", "replay", "regenerate"] and "It is delayed." in lines
    assert len(server.requests) == 3
