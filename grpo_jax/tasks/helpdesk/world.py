"""The helpdesk's generated records, the three tools that read them, and its questions.

mail(late refund)  -> sender: Ann; month: May; ticket: 4821
ticket(4821)       -> owner: Tom; status: open; product: solar lamp
web(solar lamp)    -> price: $49; city: Rome; stars: 4
"""

import functools
import itertools
import random
import re
from collections.abc import Mapping

from grpo_jax import seeds
from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool, ToolError

TOOLS = ("mail", "ticket", "web")
# A mail names a ticket, and a ticket a product: tool -> (field, the tool that takes its value).
LINKS = {"mail": ("ticket", "ticket"), "ticket": ("product", "web")}
NUM_CASES = 1500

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

# Which of a family's wordings each split may use. Validation and test also use training's.
TRAIN_WORDINGS = slice(0, 6)
VALIDATION_WORDINGS = slice(6, 8)
TEST_WORDINGS = slice(8, 10)


def normalise(text: str) -> str:
    """Returns the words and numbers of `text`, without case or punctuation."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def render(record: Mapping[str, str]) -> str:
    """Returns a record as a tool shows it."""
    return "; ".join(f"{field}: {value}" for field, value in record.items())


def _two_word_names(rng: random.Random, firsts: str, seconds: str) -> list[str]:
    pairs = list(itertools.product(firsts.split(), seconds.split()))
    return [" ".join(pair) for pair in rng.sample(pairs, NUM_CASES)]


class HelpdeskWorld:
    """The generated cases. Each is one mail, its ticket, and its product's web page.

    `keys[tool][case]` is the argument that fetches `records[tool][key]`.
    """

    def __init__(self, seed: int) -> None:
        rng = random.Random(seeds.derive("helpdesk world", seed))

        def one_of(words: str) -> str:
            return rng.choice(words.split())

        subjects = _two_word_names(rng, _SUBJECT_ADJECTIVES, _SUBJECT_NOUNS)
        tickets = [str(number) for number in rng.sample(range(1000, 10_000), NUM_CASES)]
        products = _two_word_names(rng, _PRODUCT_LINES, _PRODUCT_KINDS)
        self.keys = {"mail": subjects, "ticket": tickets, "web": products}
        self.records: dict[str, dict[str, dict[str, str]]] = {tool: {} for tool in TOOLS}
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
        record = self.records[tool].get(normalise(key))
        if record is None:
            raise ToolError("not found")
        return render(record)


# A family is named for the tools that it needs, in order, and the field that answers it.
WORDINGS = {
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
