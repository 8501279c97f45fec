"""A generated helpdesk of mail, tickets and web pages: a tool task that needs no data.

Prompts, records and answers are a few tokens long, so a 135M model can train on a CPU. Of the nine
families of questions, seven need one call, and two need a value from the first result for a second.
No two splits share a case, and a quarter of the held-out questions use wordings that training never
does.

    mail(late refund)  -> sender: Ann; month: May; ticket: 4821
    ticket(4821)       -> owner: Tom; status: open; product: solar lamp
    web(solar lamp)    -> price: $49; city: Rome; stars: 4

An episode succeeds, for a reward of 1, if it fetched the record that holds the answer and replied
with that value alone. A failure earns 0.2 times the share of needed records that it fetched, and an
unfinished episode 0. Each needless call costs 0.05, up to four.
"""

import functools
import itertools
import json
import random
import re
from collections.abc import Mapping
from dataclasses import replace

from ml_collections import ConfigDict

from grpo_jax import seeds
from grpo_jax.tasks.suite import DemonstrationKind, Script, Suite, scripted, split_sizes
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError
from grpo_jax.types import InputError, Message, Task, ToolCall, Trajectory, Verdict

_TOOLS = {"mail": "subject", "ticket": "id", "web": "product"}  # Each with its one parameter.
# A mail names a ticket, and a ticket a product: tool -> (field, the tool that takes its value).
_LINKS = {"mail": ("ticket", "ticket"), "ticket": ("product", "web")}
_NUM_CASES = 1500

# Common words, because tokens are what a step costs: each of these is one token after a space.
_PEOPLE = """Ann Ben Carl Dan Eric Frank Jack Jane Joe Mark Mary Max Paul Peter Rose Sam Sarah Tom
    Alice Anna David Maria Martin Adam"""
_CITIES = """Paris Rome Berlin London Madrid Tokyo Boston Dublin Vienna Sydney Delhi Cairo Chicago
    Toronto Seattle Denver Athens Miami Houston Dallas"""
_MONTHS = "January February March April May June July August September October November December"
_STATUSES = "open closed pending blocked solved waiting urgent paused active stalled approved"
_PRODUCT_LINES = """red blue green black white gold solar smart quick mini micro air cloud home star
    iron wind rain snow fire sea sky sun moon night deep light super power ocean river stone glass
    paper travel dual auto north metal rock"""
_PRODUCT_KINDS = """printer router camera laptop tablet phone monitor speaker scanner server
    keyboard mouse watch lamp drone radio modem sensor charger cable battery screen drive hub fan
    clock pen desk chair lock switch pump meter filter scale oven bike mixer heater panel"""
_SUBJECT_ADJECTIVES = """late lost broken wrong missing new old slow extra double final first second
    failed annual weekly daily early free bad empty full small large short long next last odd main
    joint local basic simple special formal private public initial original"""
_SUBJECT_NOUNS = """refund invoice order parcel payment delivery receipt login password account
    license update repair return quote contract bill report backup upgrade manual label discount
    shipment warranty deposit booking survey review form claim code key card plan fee offer notice
    request"""

# A family is named for the tools that it needs, in order, and the field that answers it.
_WORDINGS = {
    "ticket_owner": (
        "Who owns ticket {}?",
        "Who is the owner of ticket {}?",
        "Who is handling ticket {}?",
        "Name the owner of ticket {}.",
        "Ticket {}: who has it?",
        "Who is assigned to ticket {}?",
        "Who works on ticket {}?",
        "I need the owner for ticket {}.",
        "Who is in charge of ticket {}?",
        "Ticket {} has which owner?",
    ),
    "ticket_status": (
        "What is the status of ticket {}?",
        "What state is ticket {} in?",
        "Status of ticket {}?",
        "How is ticket {} going?",
        "Ticket {}: give its status.",
        "Check the status of ticket {}.",
        "Where does ticket {} stand?",
        "I need the status for ticket {}.",
        "What is the current state of ticket {}?",
        "Ticket {} has which status?",
    ),
    "ticket_product": (
        "Which product is ticket {} about?",
        "What product is in ticket {}?",
        "Name the product of ticket {}.",
        "Which item is ticket {} for?",
        "Ticket {}: which product?",
        "What device does ticket {} concern?",
        "Which item does ticket {} mention?",
        "I need the product for ticket {}.",
        "What device is ticket {} about?",
        "Ticket {} covers which product?",
    ),
    "mail_sender": (
        'Who sent the mail "{}"?',
        'Who is the sender of the mail "{}"?',
        "Who wrote the {} mail?",
        'Name the sender of the email "{}".',
        'Mail "{}": who is it from?',
        "Who sent the {} email?",
        'Who is the email "{}" from?',
        "I need the sender of the {} mail.",
        'Who is the author of the mail "{}"?',
        "The {} email came from whom?",
    ),
    "mail_month": (
        'When was the mail "{}" sent?',
        'In which month did the mail "{}" arrive?',
        "When did the {} mail come?",
        'Name the month of the email "{}".',
        'Mail "{}": which month?',
        "What month was the {} email sent?",
        'When did we get the email "{}"?',
        "I need the month of the {} mail.",
        'When was the mail "{}" written?',
        "The {} email came in which month?",
    ),
    "web_price": (
        "What is the price of the {}?",
        "How much is the {}?",
        "What does the {} cost?",
        "Find the price of the {}.",
        "Price of the {}?",
        "How much does the {} sell for?",
        "What would I pay for the {}?",
        "I need the price for the {}.",
        "What is the cost of the {}?",
        "The {} has what price?",
    ),
    "web_city": (
        "Where is the {} made?",
        "In which city is the {} made?",
        "Which city makes the {}?",
        "Name the city of the {}.",
        "Where does the {} come from?",
        "What city is the {} from?",
        "Where is the {} built?",
        "I need the city for the {}.",
        "Where do they produce the {}?",
        "The {} comes from which city?",
    ),
    "mail_ticket_status": (
        'What is the status of the ticket in the mail "{}"?',
        'What state is the ticket from the mail "{}" in?',
        "Status of the ticket in the {} mail?",
        'How is the ticket in the email "{}" going?',
        'Mail "{}": give the status of its ticket.',
        "Check the ticket status for the {} email.",
        'Where does the ticket in the email "{}" stand?',
        "I need the status of the ticket from the {} mail.",
        'What is the current state of the ticket in the mail "{}"?',
        "The ticket in the {} email has which status?",
    ),
    "ticket_web_price": (
        "What is the price of the product in ticket {}?",
        "How much is the product in ticket {}?",
        "What does the item in ticket {} cost?",
        "Find the price of the device in ticket {}.",
        "Ticket {}: price of its product?",
        "How much does the item from ticket {} sell for?",
        "What would I pay for the product in ticket {}?",
        "I need the price for the item in ticket {}.",
        "What is the cost of the device in ticket {}?",
        "The product in ticket {} has what price?",
    ),
}
# Each split's cases, and its own wordings of a family. Neither depends on the splits' sizes.
_TRAIN_WORDINGS = slice(0, 6)
_SPLITS = {
    "train": (range(0, 600), _TRAIN_WORDINGS),
    "validation": (range(600, 750), slice(6, 8)),
    "test": (range(750, 1000), slice(8, 10)),
    "stream": (range(1000, _NUM_CASES), slice(8, 10)),
}
_REPEAT_SHARE = 0.2

_CREDIT_FOR_RECORDS = 0.2
_COST_OF_NEEDLESS_CALL = 0.05
_MAX_CALLS_CHARGED = 4  # So that a wasteful success still beats every failure.

# For "format" demonstrations.
_WRONG_TOOL_SHARE = 0.25
_SECOND_CALL_SHARE = 0.3  # As among the questions whose first result offers a second call.


def _normalise(text: str) -> str:
    """Returns the words and numbers of `text`, without case or punctuation."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def _render(record: Mapping[str, str]) -> str:
    """Returns a record as a tool shows it."""
    return "; ".join(f"{field}: {value}" for field, value in record.items())


def _two_word_names(rng: random.Random, firsts: str, seconds: str) -> list[str]:
    pairs = list(itertools.product(firsts.split(), seconds.split()))
    return [" ".join(pair) for pair in rng.sample(pairs, _NUM_CASES)]


class HelpdeskWorld:
    """The generated cases. Each is one mail, its ticket, and its product's web page.

    `keys[tool][case]` is the argument that fetches `records[tool][key]`.
    """

    def __init__(self, seed: int) -> None:
        rng = random.Random(seeds.derive("helpdesk world", seed))

        def one_of(words: str) -> str:
            return rng.choice(words.split())

        subjects = _two_word_names(rng, _SUBJECT_ADJECTIVES, _SUBJECT_NOUNS)
        tickets = [str(number) for number in rng.sample(range(1000, 10_000), _NUM_CASES)]
        products = _two_word_names(rng, _PRODUCT_LINES, _PRODUCT_KINDS)
        self.keys = {"mail": subjects, "ticket": tickets, "web": products}
        self.records: dict[str, dict[str, dict[str, str]]] = {tool: {} for tool in _TOOLS}
        for subject, ticket, product in zip(subjects, tickets, products, strict=True):
            self.records["mail"][subject] = {
                "sender": one_of(_PEOPLE),
                "month": one_of(_MONTHS),
                "ticket": ticket,
            }
            self.records["ticket"][ticket] = {
                "owner": one_of(_PEOPLE),
                "status": one_of(_STATUSES),
                "product": product,
            }
            self.records["web"][product] = {
                "price": f"${rng.randint(10, 99)}",
                "city": one_of(_CITIES),
                "stars": str(rng.randint(1, 5)),
            }

    @functools.cached_property
    def environment(self) -> FunctionEnvironment:
        """Returns the tools `mail`, `ticket` and `web`, whose docstrings the model is told."""

        async def mail(subject: str) -> str:
            """Read a mail."""
            return self._look_up("mail", subject)

        async def ticket(id: str) -> str:
            """Read a ticket."""
            return self._look_up("ticket", id)

        async def web(product: str) -> str:
            """Read a product page."""
            return self._look_up("web", product)

        tools = [FunctionTool(function, replayable=True) for function in (mail, ticket, web)]
        return FunctionEnvironment(tools, "Look it up. Answer briefly.")

    def _look_up(self, tool: str, key: str) -> str:
        record = self.records[tool].get(_normalise(key))
        if record is None:
            raise ToolError("not found")
        return _render(record)


def build(config: ConfigDict) -> Suite:
    """Returns `helpdesk_suite` for the config's seed and sizes."""
    if config.data.path:
        raise InputError("The helpdesk is generated, so it has no use for data.path.")
    return helpdesk_suite(seed=config.data.seed, sizes=split_sizes(config))


def helpdesk_suite(*, seed: int, sizes: Mapping[str, int]) -> Suite:
    """Returns the helpdesk, with `sizes` questions for "train", "validation" and "test".

    A task's reference is {"answer": text, "calls": [[tool, argument], ...]}.
    """
    world = HelpdeskWorld(seed)
    return Suite(
        environment=world.environment,
        train=_tasks(world, "train", sizes["train"], seed),
        validation=_tasks(world, "validation", sizes["validation"], seed),
        test=_tasks(world, "test", sizes["test"], seed),
        verify=functools.partial(_verify, world),
        demonstrate=scripted(world.environment, functools.partial(_script, world)),
        stream=functools.partial(_stream, world),
    )


def _tasks(world: HelpdeskWorld, split: str, n: int, seed: int) -> list[Task]:
    """Returns `n` distinct questions. The families take turns, so that any prefix is balanced."""
    cases, own_wordings = _SPLITS[split]
    most = len(cases) * len(_WORDINGS)
    if not 0 <= n <= most:
        raise InputError(f"The helpdesk has from 0 to {most} distinct {split} questions, not {n}.")
    rng = random.Random(seeds.derive("helpdesk tasks", split, seed))
    unasked = {family: rng.sample(cases, len(cases)) for family in _WORDINGS}
    tasks = []
    for index, family in zip(range(n), itertools.cycle(_WORDINGS)):
        *tools, field = family.split("_")
        case = unasked[family].pop()
        # 4 and the number of families are coprime, so every family gets its quarter.
        wordings = _WORDINGS[family][own_wordings if index % 4 == 3 else _TRAIN_WORDINGS]
        calls = [[tool, world.keys[tool][case]] for tool in tools]
        (_, first_key), (last_tool, last_key) = calls[0], calls[-1]
        reference = {"answer": world.records[last_tool][last_key][field], "calls": calls}
        prompt = rng.choice(wordings).format(first_key)
        task = Task(f"{split}-{index}", prompt, {}, family, reference, calls_needed=len(calls))
        tasks.append(task)
    return tasks


def _stream(world: HelpdeskWorld, n: int, seed: int) -> list[Task]:
    """Returns `n` queries, of which a fifth repeat the k-th distinct one with weight 1 / k."""
    rng = random.Random(seeds.derive("helpdesk stream", seed))
    num_repeats = round(_REPEAT_SHARE * n)
    fresh = _tasks(world, "stream", n - num_repeats, seed)
    rng.shuffle(fresh)
    repeats = set(rng.sample(range(1, n), num_repeats))
    asked: list[Task] = []
    queries = []
    for position in range(n):
        if position in repeats:
            (task,) = rng.choices(asked, [1 / k for k in range(1, len(asked) + 1)])
        else:
            task = fresh.pop()
            asked.append(task)
        queries.append(replace(task, id=f"stream-{position}"))
    return queries


def _verify(world: HelpdeskWorld, task: Task, trajectory: Trajectory) -> Verdict:
    needed = task.reference["calls"]
    right_tools = [call.name for call in trajectory.tool_calls] == [tool for tool, _ in needed]
    if trajectory.status != "answered":
        return Verdict(False, 0.0, right_tools)
    results = {message.content for message in trajectory.results}
    fetched = [_render(world.records[tool][key]) in results for tool, key in needed]
    success = (
        fetched[-1]  # A lucky guess is no success.
        and _normalise(trajectory.answer) == _normalise(task.reference["answer"])
    )
    credit = 1.0 if success else _CREDIT_FOR_RECORDS * sum(fetched) / len(fetched)
    needless = min(len(trajectory.tool_calls) - sum(fetched), _MAX_CALLS_CHARGED)
    return Verdict(success, max(0.0, credit - _COST_OF_NEEDLESS_CALL * needless), right_tools)


def _random_solution(world: HelpdeskWorld, task: Task, seed: int) -> tuple[list[list[str]], str]:
    """Returns the calls and answer of a "format" demonstration.

    A quarter call a wrong tool. The rest make the right first call, sometimes follow its link to a
    second record, and answer with a random field.
    """
    rng = random.Random(seeds.derive("helpdesk format", task.id, seed))
    tool, key = task.reference["calls"][0]
    if rng.random() < _WRONG_TOOL_SHARE:
        return [[rng.choice([other for other in _TOOLS if other != tool]), key]], "unknown"
    calls = [[tool, key]]
    if tool in _LINKS and rng.random() < _SECOND_CALL_SHARE:
        field, next_tool = _LINKS[tool]
        tool, key = next_tool, world.records[tool][key][field]
        calls.append([tool, key])
    return calls, rng.choice(list(world.records[tool][key].values()))


def _script(world: HelpdeskWorld, task: Task, kind: DemonstrationKind, seed: int) -> Script:
    calls, answer = task.reference["calls"], task.reference["answer"]
    if kind == "format":
        calls, answer = _random_solution(world, task, seed)
    for index, (tool, key) in enumerate(calls):
        call = ToolCall(f"call_{index}", tool, json.dumps({_TOOLS[tool]: key}))
        yield Message("assistant", tool_calls=(call,))
    return answer
