"""Writes the archives in `178e130/`: a small example of every format that this release stored.

The archives are frozen. To see how they came about, install that commit and run:

    python tests/release/make_fixtures.py OUT

They are all unpacked in one folder. Where the release stored that folder's path, they say {ROOT}.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import desk
import httpx
import openai
import torch
import transformers

from grpo_jax import api
from grpo_jax.memory import exchange
from grpo_jax.memory.store import Store
from grpo_jax.models.byte_tokenizer import byte_tokenizer
from grpo_jax.runs.distill import distill

ARCHIVES = {
    "inputs": ["model", "task.py", "prompts.jsonl"],
    "run": ["run", "crashed_run"],
    "sweep": ["sweep"],
    "memory": ["memory", "export.jsonl", "episodes.json"],
    "student": ["student", "lessons"],
}
SMALL = {"model.name": "model", "model.lora_rank": 1, "grpo.steps": 2}
OWN = SMALL | {"data.path": "prompts.jsonl", "data.task_file": "task.py"}
OWN |= {"model.context": 128, "system.microbatch_tokens": 128}
TASK = "def variety(answer):\n    return len(set(answer)) % 5 / 4\n\n\nREWARDS = [variety]\n"


def write_inputs():
    torch.manual_seed(0)
    shape = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 32}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained("model")
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained("model")
    stop = {"eos_token_id": tokenizer.convert_tokens_to_ids(["<|end|>"])}
    Path("model/generation_config.json").write_text(json.dumps(stop))
    Path("task.py").write_text(TASK)
    rows = ({"prompt": f"Say {n}.", "reference": str(n)} for n in range(40))
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_runs():
    """The second run dies in step 2, so its memory is ahead of its checkpoint."""

    def crash(step, row):
        if step == 2:
            raise ZeroDivisionError

    config = api.load_config("own:smoke", OWN | {"system.checkpoint_every": 1})
    asyncio.run(api.train(config, "run"))
    with contextlib.suppress(ZeroDivisionError):
        asyncio.run(api.train(config, "crashed_run", crash))


def write_sweep():
    config = api.load_config("quickstart:smoke", SMALL | {"reuse.queries": 4})
    variants = {"plain": {}, "dr_grpo": {"grpo.variant": "dr_grpo"}}
    results = asyncio.run(api.sweep(config, variants, "sweep", seeds=[0, 1]))
    assert all(isinstance(result, dict) for result in results.values()), results


def write_memory(provider):
    """Writes through the proxy and through `MemoryClient`, and lists what was asked."""
    episodes = []

    def converse(through, client, rate, number):
        for query, system, fields, reward in [
            (f"Who owns T-{number}1?", None, {}, 1),
            (f"Who owns T-{number}2?", None, {"user": "ann"}, 1),
            ("Who owns my account?", desk.SYSTEM, {}, 1),
            (f"Who owns T-{number}3?", desk.SYSTEM, {}, 1),
            ("Hello", None, {}, 1),
            (f"Who owns T-{number}4?", None, {}, 0),
            (f"Who owns T-{number}5?", None, {}, None),
        ]:
            completion = desk.ask(client, query, system, **fields)
            if reward is not None:
                rate(completion.id, reward)
            asked = {"through": through, "query": query, "system": system, "fields": fields}
            answer = completion.choices[0].message.content
            episodes.append(asked | {"reward": reward, "id": completion.id, "answer": answer})

    command = [sys.executable, "-m", "grpo_jax.experiments.serve", f"--upstream={provider.url}"]
    command += ["--store=memory", "--port=0", "--embedder=hashing", "--audit_rate=0"]
    command += ["--replayable_tools=look_up", "--price=m=1,2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as proxy:
        try:
            port = next(m[1] for line in proxy.stderr if (m := re.search(r'"port": (\d+)', line)))
            url, headers = f"http://127.0.0.1:{port}", {"authorization": f"Bearer {desk.KEY}"}
            http = httpx.Client(base_url=url, headers=headers, timeout=60)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=desk.KEY)

            def rate(id, reward):
                assert http.post("/v1/feedback", json={"id": id, "reward": reward}).json()["stored"]

            converse("proxy", client, rate, 10)
            calls = provider.calls
            desk.ask(client, "Who owns T-101?")
            assert provider.calls == calls, "The repeat should have been served from memory."
            status = http.get("/status.json").json()
        finally:
            proxy.terminate()
            proxy.communicate()

    plain = openai.OpenAI(base_url=provider.url, api_key=desk.KEY)
    client = api.MemoryClient(plain, "memory", replayable_tools=["look_up"], audit_rate=0)
    converse("client", client, client.feedback, 20)
    client.close()
    with contextlib.closing(Store("memory")) as store:
        exchange.export_records(store, Path("export.jsonl"))
    told = {"episodes": episodes, "tallies": status["live"]}
    Path("episodes.json").write_text(json.dumps(told, indent=1))


def write_student(provider):
    """Distils from a store of its own, which has enough queries to hold some out."""
    plain = openai.OpenAI(base_url=provider.url, api_key=desk.KEY)
    client = api.MemoryClient(plain, "lessons", embedder="hashing")
    for n in range(30):
        client.feedback(desk.ask(client, f"Hello {n}").id, 1)
    client.close()
    settings = OWN | {"model.context": 256, "system.microbatch_tokens": 256}
    config = api.load_config("own:smoke", settings | {"reward.judge.context": 2048})
    result = asyncio.run(distill(config, "lessons", "student"))
    assert result["current"] == 1, result


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    socket.gethostname = lambda: "host"  # TensorBoard puts it in a file's name.
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs()
        with desk.provider() as provider:
            write_memory(provider)
            write_student(provider)
        write_runs()
        write_sweep()
        for file in (*Path().rglob("config.json"), *Path().rglob("commit_success.txt")):
            file.write_text(file.read_text().replace(folder, "{ROOT}"))
        for file in filter(Path.is_file, Path().rglob("*")):
            assert folder.encode() not in file.read_bytes(), f"{file} holds an absolute path."
        for name, members in ARCHIVES.items():
            with tarfile.open(out / f"{name}.tar.xz", "w:xz") as archive:
                for member in members:
                    archive.add(member, filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
