"""Made-up mail in CMU's layout, for tests and for runs that have no data."""

import itertools
import random
from datetime import datetime, timedelta
from pathlib import Path

from grpo_jax import seeds

_MAILBOXES = 6
_MAILS_EACH = 80
_FIRST_NAMES = ("Alma", "Boris", "Celia", "Dario", "Edith", "Felix", "Greta", "Hugo")
_LAST_NAMES = ("Ashdown", "Birchall", "Cresswell", "Dunmore", "Elwood", "Farrow")
_PLACES = ("Harbor", "Canyon", "Prairie", "Summit", "Delta", "Lakeside", "Mesa", "Orchard")
_THINGS = ("pipeline", "storage", "turbine", "tariff", "meter", "lease", "cable", "solar")
_PAPERS = ("contract", "audit", "forecast", "invoice", "permit", "schedule")
_BODIES = (
    "Please call me at {phone} about the {thing} figures.",
    "The quote for the {thing} work came to {amount}.",
    "Can we meet at {time} to go over the {thing} plan?",
    "We start at {time}. Dial {phone}. The budget is {amount}.",
    "I have read the {thing} draft and have no changes.",
)


def write_sample_maildir(folder: str | Path, seed: int) -> None:
    """Writes `folder/maildir`, with the corpus's quirks: copies, CRLF, names ending in a dot."""
    rng = random.Random(seeds.derive(seed, "sample maildir"))
    people = [" ".join(name) for name in itertools.product(_FIRST_NAMES, _LAST_NAMES)]
    rng.shuffle(people)
    owners, others = people[:_MAILBOXES], people[_MAILBOXES:]
    for position, owner in enumerate(owners):
        mailbox = Path(folder) / "maildir" / owner.lower().replace(" ", "-")
        newline = "\r\n" if position else "\n"
        for number in range(1, _MAILS_EACH + 1):
            other, is_sent = rng.choice(others), rng.random() < 0.4
            text = _message(owner, other, rng) if is_sent else _message(other, owner, rng)
            trays = ["sent" if is_sent else "inbox"] + ["all_documents"] * (number % 3 == 0)
            for tray in trays:
                file = mailbox / tray / f"{number}."
                file.parent.mkdir(parents=True, exist_ok=True)
                header = f"Message-ID: <{number}.{tray}.{position}@example.com>\n"
                content = (header + text).replace("\n", newline).encode()
                if not file.exists() or file.read_bytes() != content:  # Keeps a cache valid.
                    file.write_bytes(content)


def _message(sender: str, recipient: str, rng: random.Random) -> str:
    sent = datetime(2001, 1, 1, 9) + timedelta(days=rng.randrange(365))
    body = rng.choice(_BODIES).format(
        thing=rng.choice(_THINGS),
        phone=f"{rng.randint(201, 989)}-555-01{rng.randrange(100):02}",
        amount=f"${rng.randint(2, 900) * 50:,}",
        time=f"{rng.randint(1, 5)}:{rng.choice(('00', '15', '30'))} pm",
    )
    first, last = sender.split()
    return (
        f"Date: {sent:%a, %d %b %Y %H:%M:%S} -0600\n"
        f"From: {_address(sender)}\n"
        f"To: {_address(recipient)}\n"
        f"Subject: {rng.choice(_PLACES)} {rng.choice(_THINGS)} {rng.choice(_PAPERS)}\n"
        f"X-From: {last}, {first} </O=EXAMPLE/CN={last.upper()}>\n"
        f"X-To: {recipient}\n"
        f"\n{body}\n\n{first}\n"
    )


def _address(name: str) -> str:
    return f"{name.lower().replace(' ', '.')}@example.com"
