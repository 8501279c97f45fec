"""A conversation through the proxy and `MemoryClient`: its id, its ratings, and its examples."""

import contextlib
import itertools
import json

import openai
import pytest
from starlette.responses import JSONResponse

from grpo_jax.api import InputError, MemoryClient
from grpo_jax.reuse.conversations import Conversations
from grpo_jax.reuse.episodes import with_later_rounds
from grpo_jax.reuse.links import Thread
from grpo_jax.serving.tenants import Tenants
from grpo_jax.types import Message
from tests.providers.test_contract import connections, joined
from tests.serving import conftest, stack
from tests.serving.stack import TOOLS, run_tool

direct, provider, running_provider = conftest.direct, conftest.provider, conftest.running_provider

ALL = ["proxy", "proxy streamed", "client", "client streamed"]
everywhere = pytest.mark.parametrize("open_front", ALL, indirect=True)


class Front:
    """One front end, with the same methods for both."""

    def __init__(self, sdk, reuse, rate, stream):
        self.sdk, self.reuse, self.rate, self.stream = sdk, reuse, rate, stream

    def send(self, messages, **fields):
        """Returns the reply's id, its message, its trajectory id and the code of its reason."""
        fields |= {"model": "m", "messages": messages, "tools": TOOLS, "stream": self.stream}
        if is_client := isinstance(self.sdk, MemoryClient):
            reply = self.sdk.chat.completions.create(**fields)
        else:
            raw = self.sdk.chat.completions.with_raw_response.create(**fields)
            reply = raw.parse()
        id, turn = joined(reply) if self.stream else (reply.id, reply.choices[0].message.to_dict())
        if is_client:
            return id, turn, self.sdk.trajectory_id(id), self.sdk.explain(id).code
        return id, turn, raw.headers["x-trajectory-id"], raw.headers["x-reuse-reason"]

    def kinds(self):
        """Returns the kind of each stored round, by its answer."""
        entries = self.reuse.store.entries()
        return {entry.payload["trajectory"].get("answer"): entry.kind for entry in entries}


class Chat:
    """An agent's conversation. `view` makes each request's messages from the whole history."""

    def __init__(self, front, view=list, **fields):
        self.front, self.view, self.fields = front, view, fields
        self.history, self.trajectories, self.codes = [], set(), []

    def say(self, *texts):
        for text in texts:
            self.history.append({"role": "user", "content": text})
            self.codes = []
            while calls := self.step().get("tool_calls"):
                for call in calls:
                    function = call["function"]
                    result = run_tool(function["name"], **json.loads(function["arguments"]))
                    self.history.append(
                        {"role": "tool", "tool_call_id": call["id"], "content": result}
                    )
        return self

    def step(self):
        self.last, turn, self.id, code = self.front.send(self.view(self.history), **self.fields)
        self.history.append(turn)
        self.trajectories.add(self.id)
        self.codes.append(code)
        return turn


def under(prompt):
    return lambda history: [{"role": "system", "content": prompt}, *history]


def named(name):
    return {"extra_headers": {"X-Conversation-Id": name}}


@pytest.fixture(params=["proxy", "client"])
def open_front(request, tmp_path, provider):
    stream = request.param.endswith("streamed")

    def sdk(url):
        options = {"api_key": "sk-first", "max_retries": 0, "http_client": connections()}
        return openai.OpenAI(base_url=f"{url}/v1", **options)

    def open_front(share_users=False, **settings):
        """Stops the front end that was opened before, as a restart does."""
        opened.close()
        settings = {"audit_rate": 0, "waste_budget": 0} | settings
        if request.param.startswith("proxy"):
            more = {"tenants": Tenants(None, share_users), "rollout": settings.get("rollout")}
            proxy = stack.proxy(tmp_path, provider.url, reuse=settings, **more)
            caller = opened.enter_context(proxy)

            def rate(id, reward):
                if (reply := caller.rate(id, reward)).status_code != 200:
                    raise InputError(reply.text)

            return Front(sdk(caller.url), caller.service.reuse, rate, stream)
        settings |= {"replayable_tools": ["ticket", "person"], "embedder": "hashing"}
        client = MemoryClient(sdk(provider.url), tmp_path, **settings)
        opened.callback(client.close)
        return Front(client, client._reuse, client.feedback, stream)

    with contextlib.ExitStack() as opened:
        yield open_front


@everywhere
def test_a_conversation_has_one_id_and_its_rating_covers_every_round(open_front):
    front = open_front()
    chat = Chat(front).say("Who has 1?", "Thanks", "And 2?")
    assert len(chat.trajectories) == 1 and chat.codes == 3 * ["follow_up"]
    front.rate(chat.id, 1)
    assert front.kinds() == dict.fromkeys(["At D1x.", "Hello.", "At D2x."], "success")
    again = Chat(front).say("Who has 1?")
    assert again.codes == 3 * ["exact_repeat"] and again.id != chat.id
    assert len(again.say("And 3?").trajectories) == 1
    assert "exact_repeat" not in Chat(front).say("And 2?").codes  # It rested on what came before.
    front.rate(chat.id, 0)
    assert front.kinds()["At D1x."] == front.kinds()["Hello."] == "failure"


def test_a_later_rating_never_overturns_an_earlier_rounds_own(open_front, provider):
    front = open_front()
    chat = Chat(front).say("Who has 1?")
    front.rate(chat.id, 1)
    second = chat.say("And 2?").last
    chat.say("And 3?", "And 4?")
    front.rate(second, 1)
    stack.eventually(lambda: front.kinds().get("At D3x.") == "unrated")
    front.rate(chat.id, 0)
    assert [front.kinds()[f"At D{n}x."] for n in "1234"] == 2 * ["success"] + 2 * ["failure"]

    provider.fault = lambda _: JSONResponse({}, 500)
    with pytest.raises(openai.InternalServerError):
        chat.say("And 5?")
    front.rate(chat.id, 1)
    assert front.kinds()["At D4x."] == "failure"


def summarised(history):
    summary = {"role": "user", "content": f"A summary of {len(history)} messages."}
    return history if len(history) < 5 else [summary, *history[-2:]]


VIEWS = {
    "a window": lambda history: history[-2:],
    "summarised": summarised,
    "without old calls": lambda history: [
        message
        for at, message in enumerate(history)
        if at >= len(history) - 2 or not (message.get("tool_calls") or message["role"] == "tool")
    ],
    "a changing prompt": lambda history: under(f"{len(history)} steps are done.")(history),
    "a trailing prompt": lambda history: [*history, {"role": "system", "content": "Be brief."}],
    "context on the last message": lambda history: [
        *history[:-1],
        history[-1] | {"content": history[-1]["content"] + " " * len(history) + "See below."}
        if history[-1]["role"] == "user"
        else history[-1],
    ],
}


def test_it_is_followed_however_the_history_is_rewritten(open_front, provider):
    provider.script = lambda sent: stack.next_turn([m for m in sent if m["role"] != "system"])
    front, ids = open_front(), set()
    for name, view in VIEWS.items():
        chat = Chat(front, view).say("Who has 1?", "Thanks", "And 2?")
        assert len(chat.trajectories) == 1, name
        ids |= chat.trajectories
    assert len(ids) == len(VIEWS)


def test_the_header_names_a_conversation_that_content_cannot(open_front):
    front = open_front()
    ann, bo = (Chat(front, lambda history: history[-1:], **named(n)) for n in ("ann", "bo"))
    for text in ("Hi", "Bye"):
        ann.say(text), bo.say(text)
    assert len(ann.trajectories) == len(bo.trajectories) == 1 and ann.id != bo.id
    assert Chat(front, **named("ann"), user="another").say("Hi").id != ann.id
    chat = Chat(front, **named("c")).say("Who has 1?")
    chat.history.clear()
    chat.say("Who has 2?")
    front.rate("c", 1)
    assert front.kinds()["At D1x."] == front.kinds()["At D2x."] == "success"


def test_a_name_that_two_users_conversations_have_rates_neither(open_front):
    front = open_front()
    ann = Chat(front, user="ann", **named("1")).say("Who has 1?")
    Chat(front, user="bo", **named("1")).say("Who has 2?")
    with pytest.raises(InputError, match="Several"):
        front.rate("1", 1)
    front.rate(ann.id, 1)
    assert [answer for answer, kind in front.kinds().items() if kind == "success"] == ["At D1x."]


@pytest.mark.parametrize("fields", [{}, named("c")], ids=["content", "header"])
def test_a_retry_keeps_the_id_and_a_discarded_attempt_takes_no_rating(open_front, provider, fields):
    front, answers = open_front(), iter(["First.", "Kept.", "Discarded.", "Last."])
    provider.script = lambda _: next(answers)
    chat = Chat(front, **fields).say("Hi", "Go on")
    assert front.send(chat.history[:-1], **fields)[2] == chat.id
    front.rate(chat.say("And then?").id, 1)
    assert len(chat.trajectories) == 1
    stack.eventually(lambda: "Discarded." in front.kinds())
    assert [answer for answer, kind in front.kinds().items() if kind != "success"] == ["Discarded."]


def test_conversations_that_open_alike_stay_apart(open_front):
    front, clock = open_front(), itertools.count(10)

    def prompt(customer):
        return lambda history: under(f"Customer id: {customer}. It is 09:{next(clock)}.")(history)

    told_apart = [Chat(front, user="ann"), Chat(front, user="bo")]
    told_apart += [Chat(front, prompt(1001)), Chat(front, prompt(1002))]
    twins = [Chat(front), Chat(front)]
    for text, chat in itertools.product(["Hi", "Thanks"], told_apart + twins):
        chat.say(text)
    assert all(len(chat.trajectories) == 1 for chat in told_apart)
    assert len({chat.id for chat in told_apart + twins}) == 6


def test_calls_that_share_an_id_are_told_apart_by_their_arguments(open_front, provider):
    provider.call_id, front = lambda: "call_0", open_front()
    chats = [Chat(front, lambda history: history[-2:]) for _ in range(2)]
    for number, chat in enumerate(chats):
        chat.history.append({"role": "user", "content": f"Who has {number}?"})
        chat.step()
        chat.history.append({"role": "tool", "tool_call_id": "call_0", "content": '{"desk": 1}'})
    for chat in chats:
        chat.step()
    assert [len(chat.trajectories) for chat in chats] == [1, 1] and chats[0].id != chats[1].id


def test_a_few_shot_prompt_is_no_conversation_but_a_side_question_leaves_one_whole():
    conversations = Conversations()

    def ask(*texts, answer):
        roles = itertools.cycle(["user", "assistant"])
        thread = Thread("t", (), [{"role": next(roles), "content": text} for text in texts])
        round = conversations.follow(thread)
        conversations.note_reply(thread, round, Message("assistant", answer))
        return round.episode.id

    ask("Great film", answer="positive")
    assert len({ask("Great film", "positive", f"Film {n}", answer="no") for n in range(4)}) == 4
    long = "Your order left our warehouse on Monday, and should be with you soon."
    first = ask("Where is it?", answer=long)
    assert ask("Where is it?", long, "Write a title.", answer="An order") == first
    assert ask("Where is it?", long, "Thanks", answer="You are welcome.") == first
    assert ask("Where is it?", long, "Thanks", "An edited reply", "Bye", answer="Bye") == first


def test_a_fixed_greeting_that_the_model_once_wrote_joins_no_conversations():
    conversations = Conversations()
    greeting = {
        "role": "assistant",
        "content": "Welcome to Acme support! How can I help you today?",
    }

    def ask(*messages, answer):
        round = conversations.follow(thread := Thread("t", (), messages))
        conversations.note_reply(thread, round, Message("assistant", answer))
        return round.episode.id

    ask({"role": "user", "content": "Write a greeting."}, answer=greeting["content"])
    asked = ({"role": "user", "content": f"Where is order {n}?"} for n in range(4))
    assert len({ask(greeting, question, answer="On its way.") for question in asked}) == 4


@pytest.mark.parametrize("open_front", ["proxy"], indirect=True)
@pytest.mark.parametrize("fields", [{}, named("c")], ids=["content", "header"])
def test_a_conversation_and_its_ratings_outlast_a_restart(open_front, fields):
    chat = Chat(front := open_front(), **fields).say("Who has 1?")
    front.rate(chat.id, 1)
    chat.say("And 2?")
    chat.front = front = open_front()
    front.rate(chat.say("And 3?").id, 0)
    assert len(chat.trajectories) == 1
    assert [front.kinds()[f"At D{n}x."] for n in "123"] == ["success", "failure", "failure"]


def test_a_forgotten_conversation_stores_no_later_round(open_front):
    front = open_front()
    chat = Chat(front).say("I am Ann Lee")
    stack.eventually(front.kinds)
    front.reuse.store.forget(containing="Ann Lee")
    with contextlib.suppress(InputError):  # The client no longer knows such a completion.
        chat.say("Hi")
    with pytest.raises(InputError):
        front.rate(chat.id, 1)
    assert not front.kinds()


@pytest.mark.parametrize("open_front", ["client"], indirect=True)
@pytest.mark.parametrize("view", [list, VIEWS["a changing prompt"]], ids=["same", "changing"])
def test_forgetting_a_round_takes_the_later_rounds_that_hold_it(open_front, view):
    front = open_front()
    Chat(front, view).say("Who has 1?", "And 2?", "And 3?")
    Chat(front).say("Who has 4?", "And 5?")
    store = front.reuse.store
    second = [e for e in store.entries() if e.payload["trajectory"]["answer"] == "At D2x."]
    store.forget(with_later_rounds(store, second))
    assert list(front.kinds()) == ["At D1x.", "At D4x.", "At D5x."]


def test_look_ups_are_shared_by_users_but_their_values_never_are(open_front, provider):
    def converse(number, **fields):
        prompt = under(f"Customer id: {9000 + number}")
        chat = Chat(front, prompt, user=f"user-{number}", **fields)
        return chat.say("Hi", f"Who has {7001 + 13 * number}?")

    front = open_front(waste_budget=0.2)
    assert converse(0).codes == 3 * ["too_little_learned"]
    for number in range(1, 24):  # None of them is rated.
        converse(number)
    front.reuse.wait()
    for number in (100, 101):
        provider.requests.clear()
        chat = converse(number)
        assert (
            chat.codes == ["look_up", "look_up", "no_useful_read"] and len(provider.requests) == 2
        )
        assert json.loads(provider.requests[-1].raw)["messages"] == chat.view(chat.history[:-1])
        calls = [call for message in chat.history for call in message.get("tool_calls") or ()]
        own = 7001 + 13 * number
        assert [json.loads(call["function"]["arguments"])["id"] for call in calls] == [
            str(own),
            f"U{own}x",
        ]
        assert len(chat.trajectories) == 1
    assert front.reuse.stats()["look_up"] >= 4
    assert converse(102, tool_choice="none").codes[0] == "constraints"
    front = open_front(waste_budget=0.2, audit_rate=1)
    assert converse(104).codes[:2] == ["audit", "audit"] and front.reuse.stats()["audit"] == 2
    front = open_front(waste_budget=0.2, rollout=0)  # What was learned outlasts the restart.
    assert converse(103).codes[:2] == ["shadow", "shadow"] and not front.reuse.stats()["checked"]


@pytest.fixture
def heard(provider):
    """Returns the histories that the model has got since the last call. It ignores examples."""

    def script(messages):
        own = str(messages[-1]["content"]).partition("[An example")[0]
        return stack.next_turn([messages[-1] | {"content": own}])

    def heard():
        sent, provider.requests = provider.requests, []
        return [json.loads(request.raw)["messages"] for request in sent]

    provider.script = script
    return heard


def teach(front, *texts, view=list, **fields):
    front.rate(Chat(front, view, **fields).say(*texts).id, 1)


@everywhere
def test_an_example_is_the_nearest_success_and_keeps_each_request_a_prefix(open_front, heard):
    front = open_front(examples=True)
    teach(front, "Who is the owner of ticket 71?", "And 72?", user="ann")
    teach(front, "Please find the desk for 81", user="ann")
    front.rate(Chat(front, user="ann").say("Who is the owner of ticket 91 now?").id, 0)
    heard()
    Chat(front, under("Be brief."), user="ann").say("Who is the owner of ticket 5 now?")
    assert "[An example" not in str(heard())  # It has another system prompt.
    chat = Chat(front, user="ann")
    chat.say("Who is the owner of ticket 5 now?", "Please find the desk for 6")
    sent = heard()
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(sent))
    first, *rest = sent[-1]
    assert first["content"].startswith(chat.history[0]["content"]) and rest == chat.history[1:-1]
    assert [f"At D{n}x." in first["content"] for n in (71, 72, 81, 91)] == [1, 1, 0, 0]
    assert "[An example" not in str(front.reuse.store.entries())


def test_examples_are_off_by_default_and_in_shadow(open_front, heard):
    teach(open_front(), "Who is the owner of ticket 71?")
    for settings in ({}, {"examples": True, "rollout": 0}, {"examples": True, "rollout": 100}):
        chat = Chat(open_front(**settings)).say("Hi")  # The provider accepts the key.
        heard()
        Chat(chat.front).say("Who is the owner of ticket 5?")
        assert ("[An example" in str(heard())) == (settings.get("rollout") == 100)


def test_an_example_waits_for_the_request_and_goes_when_it_is_forgotten(open_front, heard):
    teach(front := open_front(examples=True), "Hi", "Who is the owner of ticket 71?", user="ann")
    heard()
    chat = Chat(front, user="ann").say("Hi", "Who is the owner of ticket 5?")
    assert ["D71x" in str(message) for message in heard()[-1][:3]] == [False, False, True]
    front.reuse.store.forget(containing="ticket 71")
    with contextlib.suppress(InputError):
        chat.say("Thanks")
    assert "[An example" not in str(heard())


@pytest.mark.parametrize("open_front", ["proxy"], indirect=True)
def test_an_example_stays_in_place_across_a_restart(open_front, heard):
    teach(front := open_front(examples=True), "Who is the owner of ticket 71?", user="ann")
    chat = Chat(front, user="ann").say("Who is the owner of ticket 5?")
    before = heard()[-1]
    chat.front = open_front(examples=True)
    chat.say("Thanks")
    assert heard()[-1][: len(before)] == before and "D71x" in before[0]["content"]


def assert_nothing_of_anns(sent):
    assert not any(value in str(sent) for value in ("Ann", "ZZ71", "U71x", "D71x", "1001", '"71'))


def test_an_example_shows_no_user_anothers_values(open_front, heard):
    front, asked = open_front(examples=True), "Who is the owner of ticket 5?"
    told = "I am Ann, code ZZ71. Who is the owner of ticket 71?"
    teach(front, told, "Thanks", user="ann")
    teach(front, told, "Thanks", view=under("Customer id: 1001"))
    heard()
    Chat(front, user="bo").say(asked)
    Chat(front).say(asked)
    assert "[An example" not in str(heard())
    Chat(front, under("Customer id: 1002")).say(asked)
    assert_nothing_of_anns(sent := heard())
    assert sent[0][1]["content"].splitlines()[-3:-1] == [
        """call: {"ticket": {"id": "<from the user's message>"}}""",
        """call: {"person": {"id": "<from the result of ticket>"}}""",
    ]
    Chat(front, user="ann").say(asked)
    assert "D71x" in str(heard())


@pytest.mark.parametrize(
    ("told", "ann", "bo"),
    [
        (["I am Ann. Who is the owner of ticket 71?"], {}, {}),
        (["Who is the owner of ticket 71, for Ann@example.com?"], {}, {}),
        (["Ann here, code ZZ71. Who is the owner of ticket 71?"], {}, {}),
        (["Who is the owner of the ticket?", "Ann, 71"], {}, {}),
        (["Who is the owner of ticket 71?"], *({"metadata": {"user_id": n}} for n in "ab")),
    ],
)
def test_nor_do_callers_without_a_user_field(open_front, heard, told, ann, bo):
    front, prompt = open_front(examples=True), under("Customer service: help@example.com.")
    teach(front, *told, view=prompt, **ann)
    heard()
    Chat(front, prompt, **bo).say("Who is the owner of ticket 5?")
    assert_nothing_of_anns(sent := heard())
    assert "[An example" in str(sent)


@pytest.mark.parametrize("open_front", ["proxy"], indirect=True)
def test_users_who_share_a_memory_see_only_an_outline_of_each_other(open_front, heard):
    front = open_front(examples=True, share_users=True)
    teach(front, "I am Ann. Who is the owner of ticket 71?", user="ann")
    for fields in ({"user": "bo"}, {}):
        heard()
        Chat(front, **fields).say("Who is the owner of ticket 5?")
        assert_nothing_of_anns(sent := heard())
        assert "[An example" in str(sent)
    Chat(front, user="ann").say("Who is the owner of ticket 5?")
    assert "D71x" in str(heard())


def test_an_example_from_another_time_has_no_results_or_answers(open_front, heard):
    front = open_front(examples=True)
    teach(front, "Who is the owner of ticket 71?", view=under("Now: 2026-03-02T09:00"), user="a")
    heard()
    Chat(front, under("Now: 2026-04-05T10:00"), user="a").say("Who is the owner of ticket 5?")
    shown = heard()[0][1]["content"]
    assert '{"ticket": {"id": "71"}}' in shown and "D71x" not in shown


def test_a_conversation_of_responses_is_followed_and_gets_its_example(tmp_path, provider, heard):
    def converse(*texts):
        items, ids = [], set()
        for text in texts:
            items.append({"role": "user", "content": [{"type": "input_text", "text": text}]})
            reply = caller.http.post(
                "/v1/responses", json={"model": "m", "input": items, "user": "ann"}
            )
            items += reply.json()["output"]
            ids.add(reply.headers["x-trajectory-id"])
        (id,) = ids
        return id

    with stack.proxy(tmp_path, provider.url, reuse={"examples": True}) as caller:
        assert caller.rate(converse("Greet me in French", "Once more")).json()["stored"]
        converse("Greet me in German", "Once more")
    own, example = json.loads(provider.requests[-1].raw)["input"][0]["content"]
    assert own["text"] == "Greet me in German" and example["type"] == "input_text"
    assert 'user: "Greet me in French"\nassistant: "Hello."\nuser: "Once more"' in example["text"]
