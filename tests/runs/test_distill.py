import asyncio
import json

import httpx
import openai
import pytest

from grpo_jax import api
from grpo_jax.clients.openai_wire import write_completion
from grpo_jax.data.splits import TrainedTasks
from grpo_jax.memory.store import Store
from grpo_jax.reuse.episodes import remember, to_entry
from grpo_jax.runs import inputs
from grpo_jax.runs.distill import Versions, distill
from grpo_jax.runs.distill_data import read_distillation_data, tenant_key, tenant_of
from grpo_jax.runs.workdir import Workdir
from grpo_jax.stages.ruler import Judgement
from grpo_jax.training.judges import Judges
from grpo_jax.types import Conversation, Message, Task, Trajectory

SETTINGS = {"model.lora_rank": 0, "model.context": 128, "system.microbatch_tokens": 128}
SETTINGS |= {"warm_start.epochs": 10, "warm_start.learning_rate": 0.02}


@pytest.mark.slow
def test_a_version_is_promoted_only_if_it_is_no_worse_and_can_be_rolled_back(tmp_path, monkeypatch):
    store, workdir = Store(tmp_path / "store", "hashing"), tmp_path / "student"
    config = api.load_config("quickstart:smoke", SETTINGS)

    def run(score):
        async def judge(task, transcripts, seed):
            return [Judgement(score(steps[-1].text), "") for steps in transcripts]

        monkeypatch.setattr(Judges, "relative", staticmethod(judge))
        return asyncio.run(distill(config, store.file, workdir))

    def teach(answer):
        for n in range(40):
            said = Conversation((Message("user", f"Hi {n}"), Message("assistant", answer)))
            remember(store, Task("t", f"Hi {n}"), Trajectory((said,), answer), 1, "a closed model")

    with pytest.raises(api.InputError, match="too few"):
        run(None)
    teach("Yes")
    better = run(lambda answer: float(answer == "Yes"))
    assert better["promoted"] and better["current"] == 1
    assert better["answer_quality"]["old"] == 0 and better["answer_quality"]["new"] == 1

    teach("No")
    worse = run(lambda answer: float(answer == "Yes"))
    assert worse["success"]["new"] == 1 and not worse["promoted"]
    assert (worse["version"], worse["current"]) == (2, 1)
    with pytest.raises(api.InputError, match="Nothing was promoted"):
        run(lambda answer: None)
    assert Versions(workdir).roll_back() == 0
    with pytest.raises(api.InputError, match="is the first"):
        Versions(workdir).roll_back()
    assert Versions(workdir).folder(1).config().model.context == 128
    assert Versions(workdir).folder(1).read("promotion")["tenants"] == [tenant_key("default")]
    assert Versions(workdir).folder(0).read("promotion")["tenants"] == []
    asked = [Task("", f"Hi {n}") for n in range(40)]
    trained = inputs.recorded(Versions(workdir).folder(1)).trained.among(asked)
    assert trained == [not example.is_held_out for example in read_distillation_data(store)]

    seen = inputs.Inputs(trained=TrainedTasks.of(asked))
    seen.write(Versions(workdir).folder(0))
    with pytest.raises(api.InputError, match="trained on 40 of them"):
        run(None)


def greeting(context, redact=None):
    said = Conversation((Message("user", "Hi"), Message("assistant", "Yes")))
    return to_entry(Trajectory((said,), "Yes"), context, "m", 1, redact)


@pytest.mark.parametrize(
    ("context", "name"),
    [
        ({"user": "ann", "inbox": "ann@example.com"}, "default"),  # A run's task.
        ({"user": '"ann/b\\n"', "tool_choice": '"none"'}, "default/user=ann%2Fb%0A"),
        ({"user": "17", "proxy.tenant": "key:1"}, "key:1/user=17"),
        ({"user": "17"}, "default/user=17"),
        ({"user": '"ann"', "extra_body": '{"user": "ann"}'}, "default/user=ann"),
        ({"user": '"ann"', "extra_body": '{"user": "bob"}'}, "default/user=ann/user=bob"),
        ({"extra_body": '{"top_k": 5, "user": null}'}, "default"),
        ({"proxy.tenant": "name:acme", "max_tokens": "9"}, "name:acme"),
        ({"proxy.tenant": "name:acme", "speaker": '"ann"'}, "name:acme/speaker=ann"),
    ],
)
def test_a_tenant_is_who_called(context, name):
    assert tenant_of(greeting(context)) == name


def test_a_memory_clients_users_are_tenants_however_they_are_passed(tmp_path):
    def reply(request):
        return httpx.Response(200, json=write_completion("id", "m", Message("assistant", "Yes")))

    http = httpx.Client(transport=httpx.MockTransport(reply))
    plain = openai.OpenAI(api_key="key", base_url="http://provider.test/v1", http_client=http)
    client = api.MemoryClient(plain, tmp_path, embedder="hashing")
    ways = [{"user": 1}, {"user": 2}, {"extra_body": {"user": "ann"}}, {"extra_body": {"user": 3}}]
    for way in ways:
        messages = [{"role": "user", "content": "Hi"}]
        client.feedback(client.chat.completions.create(model="m", messages=messages, **way).id, 1)
    client.close()
    tenants = [example.tenant for example in read_distillation_data(Store(tmp_path))]
    assert tenants == [f"default/user={user}" for user in (1, 2, "ann", 3)]


def test_headers_and_redacted_users_set_tenants_apart():
    keys = ("proxy.route", "client.tenant", "extra_headers", "extra_query")
    entries = [greeting({key: json.dumps(who)}) for key in keys for who in "ab"]
    entries += [greeting({"user": json.dumps(who)}, lambda text: "X") for who in "ab"]
    entries += [greeting({"proxy.tenant": who}, lambda text: "X") for who in "ab"]
    assert len({tenant_of(entry) for entry in entries}) == 12
    assert tenant_of(greeting({"proxy.tenant": "a"}, lambda text: text.replace("Hi", "X"))) == "a"


@pytest.fixture
def learned_from(tmp_path):
    """Starts `distill` on three tenants with a query each. It stops once it has chosen."""
    store, config = Store(tmp_path / "store", "hashing"), api.load_config("quickstart:smoke")
    for tenant, user in [("a", {}), ("b", {"user": '"ann"'}), ("b", {"user": '"bob"'})]:
        store.add(greeting({"proxy.tenant": tenant} | user))

    def run(workdir="student", **options):
        with pytest.raises(api.InputError) as refusal:
            asyncio.run(distill(config, store.file, tmp_path / workdir, **options))
        _, is_chosen, count = str(refusal.value).partition("to test on: ")
        return int(count.rstrip(".")) if is_chosen else str(refusal.value)

    run.config, run.partition = config, store.entries()[0].partition
    return run


def test_tenants_are_mixed_only_when_it_is_asked_for(learned_from):
    refusal = learned_from()
    assert all(x in refusal for x in ("--tenant", "--mix_tenants", " a ", "b/user=ann", "=bob"))
    assert learned_from(tenants=["a"]) == learned_from(partition=learned_from.partition) == 1
    assert "b/user=ann" in learned_from(tenants=["b"])
    assert learned_from(tenants=["b"], mix_tenants=True) == 2
    assert learned_from(tenants=["a", "b/user=ann"]) == 2
    assert learned_from(mix_tenants=True) == 3


def test_weights_that_learned_from_another_tenant_are_not_trained_on(learned_from, tmp_path):
    def write_run(folder, config):
        (folder.checkpoints / "0").mkdir(parents=True)
        folder.write("config", {"config": config.to_dict()})
        inputs.Inputs().write(folder)

    versions = Versions(tmp_path / "student")
    write_run(versions.folder(1), learned_from.config)
    versions.folder(1).write("promotion", {"tenants": [tenant_key("a")]})
    versions.promote(1)
    current = tmp_path / "student/current"
    branched = api.load_config("quickstart:smoke", {"warm_start.run": str(current)})
    write_run(Workdir(tmp_path / "branch"), branched)

    for source in ({}, *({"workdir": "new", "start": s} for s in (current, tmp_path / "branch"))):
        assert "another tenant: a." in learned_from(tenants=["b/user=ann"], **source)
        assert learned_from(tenants=["a"], **source) == 1
        assert "another tenant: a." in learned_from(tenants=["b"], mix_tenants=True, **source)
        assert learned_from(tenants=["a", "b/user=ann"], **source) == 2
        assert learned_from(mix_tenants=True, **source) == 3
