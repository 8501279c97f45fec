"""What the helpdesk is asked, and in which words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """The answer is `field` of the last record on the way through `tools`."""

    tools: tuple[str, ...]
    field: str
    wordings: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join((*self.tools, self.field))


# Which of a family's wordings each split may use. Validation and test also use training's.
TRAIN_WORDINGS = slice(0, 6)
VALIDATION_WORDINGS = slice(6, 8)
TEST_WORDINGS = slice(8, 10)

FAMILIES = (
    Family(
        ("ticket",),
        "owner",
        (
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
    ),
    Family(
        ("ticket",),
        "status",
        (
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
    ),
    Family(
        ("ticket",),
        "product",
        (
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
    ),
    Family(
        ("mail",),
        "sender",
        (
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
    ),
    Family(
        ("mail",),
        "month",
        (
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
    ),
    Family(
        ("web",),
        "price",
        (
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
    ),
    Family(
        ("web",),
        "city",
        (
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
    ),
    Family(
        ("mail", "ticket"),
        "status",
        (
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
    ),
    Family(
        ("ticket", "web"),
        "price",
        (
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
    ),
)
