"""Each notebook runs in a real kernel at smoke size, and its install cell on a stand-in for pip."""

import asyncio
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from grpo_jax.tasks.own import rewards, trl
from grpo_jax.types import Conversation, Task, Trajectory
from tests import preludes
from tests.remote import remote_model

COLABS = Path(__file__).parents[1] / "colabs"


def code_of(name):
    cells = nbformat.read(COLABS / f"{name}.ipynb", 4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


def test_the_notebooks_share_their_install_cell_and_have_no_other_form_field():
    notebooks = [code_of(file.stem) for file in COLABS.glob("*.ipynb")]
    assert len(notebooks) == 3 and len({cells[0] for cells in notebooks}) == 1
    for cells in notebooks:
        assert re.findall(r"(\w+) = .*@param", "\n".join(cells)) == ["GIT_URL"]


@pytest.fixture
def install(monkeypatch):
    """Runs the install cell where the project is missing. Returns what it asked pip for."""
    find_spec, asked = importlib.util.find_spec, []
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *y: None if x == "grpo_jax" else find_spec(x, *y)
    )
    # NumPy's compiled code is loaded. pytest has none, so pip may replace it.
    installed = list(map(importlib.metadata.distribution, ("numpy", "pytest")))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: installed)
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)

    def run_cell(url, *errors, gpus=""):
        def pip(command, **_):
            asked.append((command[-1], Path(command[-2]).read_text().split()))
            error = errors[len(asked) - 1] if errors[len(asked) - 1 :] else ""
            if len(asked) > 1:
                monkeypatch.setattr(importlib.metadata, "version", lambda name: "99")
            return subprocess.CompletedProcess(command, bool(error), "", error)

        asked.clear()
        monkeypatch.setattr(subprocess, "run", pip)
        monkeypatch.setattr(shutil, "which", lambda name: gpus)
        monkeypatch.setattr(subprocess, "getoutput", lambda command: gpus)
        exec(code_of("compare_ablations")[0].replace('GIT_URL = ""', f"GIT_URL = {url!r}"), {})
        return asked

    return run_cell


def test_the_install_cell_keeps_what_is_loaded_and_says_what_is_wrong(install):
    url, kept = "https://git.example/me/project@v1", [f"numpy=={np.__version__}"]
    assert install(f" {url}") == [(f"grpo-jax @ git+{url}", kept)]
    assert install(f"git+{url}", gpus="GPU 0: T4 (UUID: 1)")[0][0] == f"grpo-jax[cuda] @ git+{url}"
    with pytest.raises(ValueError, match="GIT_URL is empty"):
        install(" ")
    with pytest.raises(RuntimeError, match=r"Check GIT_URL\.\nrepository not found"):
        install(url, "repository not found")
    with pytest.raises(RuntimeError, match=r"replaced numpy\. Choose Runtime > Restart"):
        install(url, "ERROR: ResolutionImpossible")


def test_the_training_notebooks_reward_prefers_a_right_and_brief_answer():
    """A random model calls no tool, so running the notebook cannot show that its reward works."""
    written = next(x for x in code_of("train_on_your_tools") if x.startswith("%%writefile"))
    exec(written.partition("\n")[2], defined := {})
    scoring = rewards.read_scoring("notebook", defined)
    verify = rewards.OwnVerifier(scoring, trl.TrlBatches([], 1), asyncio.ensure_future)
    task = Task(
        "1", "How many metres are 2 miles?", reference=str(defined["to_metres"](2, "miles"))
    )
    right, wordy, wrong = (
        verify(task, Trajectory((Conversation(()),), answer))
        for answer in ("3,219.", "It is 3219 metres.", "32190")
    )
    assert right.success and not wordy.success and right.reward > wordy.reward > wrong.reward == 0


def outputs_of(name, folder, monkeypatch, replacing=("", ""), **environment):
    """Runs a notebook, and checks that it draws a curve. Returns what it printed, and its HTML."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    offline = {"GRPO_JAX_SMOKE": "1", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    for variable, value in (offline | environment).items():
        monkeypatch.setenv(variable, value)
    notebook = nbformat.read(COLABS / f"{name}.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace(*replacing)
    first = preludes.FEW_COLLECTIONS if name.startswith("memory") else preludes.BEFORE_TRAINING
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first))
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    return printed, [output.get("data", {}).get("text/html", "") for output in outputs]


@pytest.mark.slow
def test_training_ones_own_agent(tmp_path, monkeypatch):
    printed, pages = outputs_of("train_on_your_tools", tmp_path, monkeypatch)
    assert "Step 1 had a mean reward" in printed and any("300 fathoms" in page for page in pages)
    assert "How many metres" in (tmp_path / "runs/metres/trajectories/test_final.txt").read_text()


@pytest.mark.slow
def test_comparing_ablations(tmp_path, monkeypatch):
    _, pages = outputs_of("compare_ablations", tmp_path, monkeypatch)
    assert "| dr_grpo | gain | 1 | 4 |" in (tmp_path / "report.md").read_text()
    assert any("assistant" in page and "<iframe" not in page for page in pages)


@pytest.mark.slow
def test_a_memory_in_front_of_a_local_model_needs_no_key(tmp_path, monkeypatch):
    printed, _ = outputs_of("memory_in_front_of_an_api", tmp_path, monkeypatch)
    assert "Serving random:tiny" in printed and "of 16 answers were right" in printed


@pytest.mark.slow
def test_a_memory_in_front_of_a_provider(tmp_path, monkeypatch):
    def reply(messages):
        if messages[-1]["role"] == "tool":
            return f"It is {messages[-1]['content']}."
        order = messages[-1]["content"].split()[-1].strip("?")
        function = {"name": "order_status", "arguments": f'{{"id": "{order}"}}'}
        return {"tool_calls": [{"id": "c", "type": "function", "function": function}]}

    with remote_model(reply) as server:
        provider = 'BASE_URL, MODEL = "", ""', f'BASE_URL, MODEL = "{server.url}", "m"'
        name = "memory_in_front_of_an_api"
        printed, _ = outputs_of(name, tmp_path, monkeypatch, provider, OPENAI_API_KEY="k")
    answers = re.findall(r"^(\w+) +It is (\w+)\.$", printed, re.MULTILINE)[:3]
    assert answers == [("regenerate", "shipped"), ("replay", "shipped"), ("regenerate", "delayed")]
    assert ["A16" in str(request["messages"]) for request in server.requests[:3]] == [True] * 3
    assert "delayed" in str(server.requests[2]) and "16 of 16 answers were right" in printed
