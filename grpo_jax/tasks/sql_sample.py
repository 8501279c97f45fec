"""A made-up database of shops, with questions in the format of a user's own."""

import contextlib
import json
import random
import sqlite3
from pathlib import Path

_TOWNS = ("Ashby", "Brook", "Corve", "Dunmere", "Elwick")
_SHOPS = tuple(
    f"{colour} {animal}"
    for colour in ("Red", "Blue", "Gold", "Grey")
    for animal in ("Fox", "Owl", "Elk", "Hen", "Ram")
)
_ABOUT_A_SHOP = {
    "Where is {}?": "SELECT town FROM shop WHERE name = '{}'",
    "How many people work at {}?": "SELECT staff FROM shop WHERE name = '{}'",
    "Which county is {} in?": (
        "SELECT county FROM town JOIN shop ON town.name = shop.town WHERE shop.name = '{}'"
    ),
}
_ABOUT_A_TOWN = {
    "How many shops has {}?": "SELECT count(*) FROM shop WHERE town = '{}'",
    "List the shops of {}, largest first.": (
        "SELECT name FROM shop WHERE town = '{}' ORDER BY staff DESC"
    ),
}


def write_sample_database(folder: Path, seed: int) -> None:
    """Writes `shops.sqlite` and `shops.jsonl`."""
    rng = random.Random(seed)
    towns = [(town, rng.choice(["North", "South", "West"])) for town in _TOWNS]
    shops = zip(_SHOPS, _TOWNS * 4, rng.sample(range(2, 90), len(_SHOPS)), strict=True)
    with contextlib.closing(sqlite3.connect(folder / "shops.sqlite")) as database, database:
        database.execute("CREATE TABLE town (name TEXT PRIMARY KEY, county TEXT)")
        database.execute("CREATE TABLE shop (name TEXT, town TEXT REFERENCES town, staff INTEGER)")
        database.executemany("INSERT INTO town VALUES (?, ?)", towns)
        database.executemany("INSERT INTO shop VALUES (?, ?, ?)", shops)
    lines = [
        json.dumps({"question": question.format(name), "sql": sql.format(name)}) + "\n"
        for names, templates in ((_SHOPS, _ABOUT_A_SHOP), (_TOWNS, _ABOUT_A_TOWN))
        for name in names
        for question, sql in templates.items()
    ]
    (folder / "shops.jsonl").write_text("".join(lines))
