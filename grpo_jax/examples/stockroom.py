"""A whole task file, with a tool, a set-up and two rewards. Run it to print some prompts."""

import json
from collections.abc import Iterator
from typing import Any

ITEMS = ("bolts", "nuts", "hinges", "screws", "washers", "nails", "hooks", "clamps")

SYSTEM_PROMPT = "You keep a stockroom. Answer in a few words."
RUBRIC = "A good attempt takes just what was asked for, and says how many are left."


def episode(row: dict[str, Any]) -> Iterator[dict[str, int]]:
    """Sets up one attempt, yields its state, and tears it down."""
    stock = dict.fromkeys(ITEMS, 50)  # Each attempt gets its own.
    yield stock
    stock.clear()


def take(item: str, count: int, state: dict[str, int]) -> str:
    """Takes items from the stock."""
    state[item] -= count
    return f"{state[item]} left"


def final_state(state: dict[str, int]) -> dict[str, int]:
    """Returns the JSON data that rewards get as `state`."""
    return state


def took_the_order(row: dict[str, Any], state: dict[str, int]) -> bool:
    """Returns whether exactly the ordered items left the stock."""
    return state == dict.fromkeys(ITEMS, 50) | {row["item"]: 50 - int(row["count"])}


def said_what_is_left(answer: str, reference: str) -> bool:
    """Returns whether the answer holds the number that is left."""
    return reference in answer.split()


TOOLS = [take]
REWARDS = [took_the_order, said_what_is_left]


def prompts() -> Iterator[str]:
    """Yields the lines of a prompts file. Fields but `prompt` and `reference` go to `row`."""
    for item in ITEMS:
        for count in range(2, 42):
            row = {"prompt": f"I need {count} {item}.", "reference": str(50 - count)}
            yield json.dumps(row | {"item": item, "count": count})


if __name__ == "__main__":
    print(*prompts(), sep="\n")
