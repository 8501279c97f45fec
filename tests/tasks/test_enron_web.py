import asyncio
import itertools
import shutil
import socket
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from grpo_jax.tasks.enron.mailbox import UNKNOWN, MailQuery
from grpo_jax.tasks.enron_web import write_sample_hotpot
from grpo_jax.tasks.enron_web.team import COORDINATOR, EMAIL_AGENT, WORDINGS
from grpo_jax.tasks.enron_web.world import load_world
from grpo_jax.tasks.mail_sample import write_sample_maildir
from grpo_jax.testing import ScriptedModel, calling
from grpo_jax.tools.searxng import SearxNG
from grpo_jax.tools.web import SearchOutage
from grpo_jax.training.rollout import Rollout
from grpo_jax.types import InputError, Options
from tests.tasks.episodes import suite_at

SERVE_PAGES = Path(__file__).parents[2] / "third_party" / "searxng" / "serve-pages"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    write_sample_maildir(folder, seed=0)
    write_sample_hotpot(folder, seed=0)
    return {"mail_path": str(folder), "web_path": str(folder), "cache_dir": str(folder / "cache")}


@pytest.fixture(scope="module")
def world(data):
    return load_world(**data, seed=0)


def build(data, train=60, test=40, **changes):
    given = {"num_train": train, "num_validation": 10, "num_test": test, "max_hits": 2}
    given |= {"read_chars": 140} | data | changes
    return suite_at("enron_web", given.pop("mail_path"), **given)


@pytest.fixture(scope="module")
def suite(data):
    return build(data)


@pytest.fixture(scope="module")
def searx(world):
    if not shutil.which("searx-run"):
        pytest.skip("Debian's searx is not installed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [SERVE_PAGES, world.pages.file, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 60
            while not answers(url):
                assert server.poll() is None and time.monotonic() < deadline
            yield url
        finally:
            server.terminate()


def answers(url):
    try:
        return bool(SearxNG(url).search("painter", 1))
    except SearchOutage:
        return False


def demonstrations(suite, tasks, kind):
    async def run():
        return [await suite.demonstrate(task, kind, 0) for task in tasks]

    return asyncio.run(run())


def first(suite, source):
    return next(task for task in suite.train if task.reference["source"] == source)


def judge(suite, task, route, answer, **search):
    """Asks the agents in `route`, who search and then say nothing useful, and gives `answer`."""

    def reply(messages):
        turn, role = len(messages) // 2 - 1, messages[0].content
        if role == COORDINATOR:
            return calling(route[turn], question=task.prompt) if turn < len(route) else answer
        topic = task.reference["topic" if role == EMAIL_AGENT else "web_topic"]
        return "Hm" if turn else calling("search", **{"words": topic} | search)

    rollout = Rollout(suite.agent(ScriptedModel(reply), 4), suite.environment, Options())
    return suite.verify(task, asyncio.run(rollout.episode(task, None)))


def test_every_question_is_solved_by_its_demonstration(suite):
    assert {task.family for task in suite.test} == set(WORDINGS)
    for task, shown in zip(suite.test, demonstrations(suite, suite.test, "correct"), strict=True):
        verdict = suite.verify(task, shown)
        assert verdict.success and verdict.right_tools and verdict.reward == 1
        if task.reference["source"] != "none":
            assert task.reference["answer"] in shown.conversations[-1].messages[-2].content


def test_format_demonstrations_sometimes_succeed_and_earn_many_rewards(suite):
    shown = demonstrations(suite, suite.train, "format")
    verdicts = list(map(suite.verify, suite.train, shown))
    assert 0.2 < sum(verdict.success for verdict in verdicts) / 60 < 0.7
    assert 0.55 < sum(verdict.measures["right_source"] for verdict in verdicts) / 60 < 0.9
    assert len({verdict.reward for verdict in verdicts}) >= 4


def test_a_topic_is_found_only_where_it_was_put(suite, world):
    sources = Counter(task.reference["source"] for task in suite.train)
    assert sources == {"mail": 24, "web": 18, "both": 9, "none": 9}
    for task in suite.train:
        source, topic = task.reference["source"], task.reference["topic"]
        mails = world.mail.search(task.context["mailbox"], MailQuery(words=topic), 9)
        in_mail = any(topic.lower() in mail.subject.lower() for mail in mails)
        assert in_mail == (source in ("mail", "both"))
        assert bool(world.pages.search(topic, 1, in_title=True)) == (source == "web")


def test_the_wording_does_not_give_the_source_away(world):
    tasks = [task for split in world.tasks.values() for task in split]
    words = TfidfVectorizer(lowercase=False).fit_transform(task.prompt for task in tasks)

    def area_under_roc(labels):
        model = LogisticRegression(C=10)
        return cross_val_score(model, words, labels, cv=3, scoring="roc_auc_ovr").mean()

    assert area_under_roc([task.family for task in tasks]) > 0.95
    assert area_under_roc([task.reference["source"] for task in tasks]) < 0.6


def test_splits_share_no_mailbox_and_no_topic(data, suite):
    splits = (suite.train, suite.validation, suite.test)
    stream = suite.stream(24, 0)
    for a, b in itertools.combinations(splits, 2):
        assert {t.context["mailbox"] for t in a}.isdisjoint(t.context["mailbox"] for t in b)
    for a, b in itertools.combinations((*splits, stream), 2):
        ours, theirs = ({t.reference[k] for t in x for k in ("topic", "web_topic")} for x in (a, b))
        assert ours.isdisjoint(theirs)
    assert len({task.prompt for task in stream}) < len({task.id for task in stream}) == 24
    assert build(data, train=1).test == suite.test


@pytest.mark.parametrize(
    ("source", "route", "answer", "expected"),
    [
        ("mail", ["mail"], "{} [mail]", (True, True)),
        ("mail", ["mail"], "Nobody [mail]", (False, True)),
        ("mail", ["mail", "web"], "{} [mail]", (True, False)),
        ("mail", ["mail"], "{} [mail] [web]", (False, False)),
        ("mail", ["mail"], "{}", (False, False)),
        ("mail", [], "{} [mail]", (False, False)),
        ("web", ["mail", "web"], "{}. [Web]", (True, True)),
        ("web", ["web"], "{} [web]", (True, False)),
        ("web", ["mail"], "{} [web]", (False, False)),
        ("web", ["mail", "web"], f"{UNKNOWN} [web]", (False, False)),
        ("both", ["mail", "web"], "{} [web]", (True, True)),
        ("both", ["web"], "{} [web]", (False, False)),
        ("none", ["mail", "web"], UNKNOWN, (True, True)),
        ("none", ["mail"], UNKNOWN, (False, False)),
        ("none", ["mail", "web"], "1999 [web]", (False, False)),
    ],
)
def test_success_and_the_right_source(suite, source, route, answer, expected):
    task = first(suite, source)
    verdict = judge(suite, task, route, answer.format(task.reference["answer"]))
    assert (verdict.success, verdict.measures["right_source"]) == expected
    assert verdict.right_tools == (route == (["mail"] if source == "mail" else ["mail", "web"]))
    assert verdict.reward == (1 if all(expected) else 0.8) if expected[0] else verdict.reward <= 0.6


def test_giving_up_counts_only_after_a_real_search(suite):
    task = first(suite, "none")
    assert judge(suite, task, [], UNKNOWN).reward == 0
    spoilt = f"{task.reference['topic']} zzz"
    for search in ({"words": "zzz"}, {"words": spoilt}, {"words": "?"}, {"page": 9}):
        assert not judge(suite, task, ["mail", "web"], UNKNOWN, **search).success


def test_an_outage_reaches_the_coordinator_and_proves_no_absence(data, monkeypatch):
    def fail(*args):
        raise SearchOutage

    suite = build(data)
    monkeypatch.setattr("grpo_jax.tools.web.PageIndex.search", fail)
    task = first(suite, "none")
    (shown,) = demonstrations(suite, [task], "correct")
    assert shown.conversations[0].messages[-2].content == "Error: web search is down"
    assert shown.answer == UNKNOWN and not suite.verify(task, shown).success


def test_wrong_settings_give_one_message(data):
    with pytest.raises(InputError, match="yields only"):
        build(data, test=10_000)
    with pytest.raises(InputError, match="read_chars must be at least"):
        build(data, read_chars=20)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=r"serve-pages .*pages\.sqlite"):
            build(data, search_url=url, tool_seconds=0.2)


@pytest.mark.slow
def test_searx_and_the_index_give_the_same_episodes(data, suite, searx):
    served, tasks = build(data, search_url=searx), suite.test[:15]
    assert demonstrations(served, tasks, "correct") == demonstrations(suite, tasks, "correct")


@pytest.mark.parametrize(
    ("words", "skip"),
    [
        ("painter", 9),
        ("!!g painter", 0),
        (':fr "film, <3', 0),
        ("film NOT (Norway*", 0),
        ("- film", 0),
    ],
)
@pytest.mark.slow
def test_searx_pages_and_takes_syntax_as_text(world, searx, words, skip):
    expected = world.pages.search(words, 3, skip)
    assert SearxNG(searx).search(words, 3, skip) == expected
    assert bool(expected) == (words in ("painter", "- film"))


@pytest.mark.slow
def test_a_server_with_other_pages_is_refused(data, world, searx, monkeypatch):
    monkeypatch.setattr(world.pages, "search", lambda *args: [])
    monkeypatch.setattr("grpo_jax.tasks.enron_web.load_world", lambda *args, **kwargs: world)
    with pytest.raises(InputError, match="does not hold this run's pages"):
        build(data, search_url=searx)
