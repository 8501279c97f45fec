"""Describes what a `forget` applies to, in a form that is stored without the forgotten text.

Other processes may hold that text in RAM, for example in an episode that is still open. So each
forget leaves a `Notice` in the store, against which they check what they hold. Someone who can read
the store could confirm a guess against a notice's digest, so it is emptied after 30 days.
"""

import dataclasses
import hashlib
import html
import itertools
import json
import re
import secrets
import unicodedata
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_jax.records import from_data
from grpo_jax.types import Conversation, InputError, Message, Task, Tool, ToolCall, Trajectory

_INVISIBLE = "\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff"
_BREAKS = "\n\r\v\f\x85\u2028\u2029"
# Whitespace and invisible characters, with the ">" that starts a quoted line of a mail.
_GAP = re.compile(rf"((?:[{_BREAKS}][\s>]*|[\s{_INVISIBLE}])+)")
# A gap that may lie inside a word: a line break, or nothing but invisible characters.
_SOFT_GAP = re.compile(rf"[{_BREAKS}]|^[{_INVISIBLE}]+$")
_HYPHEN_AT_BREAK = re.compile(rf"[-=](?=[ \t]*[{_BREAKS}])")  # A mail's source wraps with "=".
# What may stand for a space: tags, emphasis, a form's "+", and the mark that starts a comment line.
_MARKUP = re.compile(rf"</?[a-zA-Z][^<>\0]{{0,200}}>|[*_`+]|(?<=[{_BREAKS}])[ \t]*[#/|]+")
_ESCAPE = re.compile(
    r"(?<!\\)\\+(?:u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|x([0-9a-fA-F]{2})|([nrtf\"'/]))"
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f"}
# Typographic dashes and apostrophes, and Turkish's dotless i, which `casefold` keeps apart.
_ALIKE = str.maketrans("\u2010\u2012\u2013\u2018\u2019\u02bc\u0131", "---'''i")
# The words of our own formats are not searched, or "Stan" would match every "assistant".
_OWN_WORDS = frozenset(
    [
        *(
            field.name
            for kind in (Task, Trajectory, Conversation, Message, Tool, ToolCall)
            for field in dataclasses.fields(kind)
        ),
        *("system", "user", "assistant", "tool", "answered", "out_of_turns"),
        *("regenerate", "replay", "adapt", "trajectory", "model", "pattern", "reused", "schemas"),
        *("sampled", "given_twice", "proxy.tenant", "proxy.route", "client.tenant", "asker"),
        *("type", "object", "string", "properties", "required"),
    ]
)


class WasForgotten(InputError):
    """Raised for a write that would bring back something that has been forgotten."""


@dataclass(frozen=True)
class Phrase:
    """Holds a text to search for, of which only a salted digest and the spacing are kept.

    It matches in any case, Unicode form and kind of space, across line breaks, invisible characters
    and markup, under JSON, HTML and URL escapes, and inside longer words. Accents count, and so
    does a space between letters: "Al Li" is not in "calling".
    """

    salt: str
    digest: str
    checksum: int  # A 16-bit rolling hash, so that few windows of a text need a full digest.
    length: int  # The number of characters, not counting the gaps between words.
    gaps: Sequence[int]  # The offsets of its gaps.
    spaces: Sequence[int]  # The offsets of those gaps that certainly separate words.

    @classmethod
    def of(cls, text: str) -> "Phrase":
        """Returns the phrase for a text, with a new random salt."""
        pieces, salt = _split(text), secrets.token_hex(16)
        if not (letters := "".join(pieces[::2])):
            raise InputError("The text to forget is blank.")
        gaps, spaces = (sorted(o for o in found if 0 < o < len(letters)) for found in _gaps(pieces))
        checksum = int(_checksums(letters, len(letters), salt)[0])
        return cls(salt, _digest(letters, salt), checksum, len(letters), gaps, spaces)

    def is_in(self, data: Any) -> bool:
        """Returns whether any string in `data` holds the phrase, however deeply it is nested."""
        text = "\0".join(string for string in _strings(data) if string not in _OWN_WORDS)
        return any(map(self._is_in_text, _readings(text)))

    def _is_in_text(self, text: str) -> bool:
        pieces = _split(text)
        letters = "".join(pieces[::2])
        candidates = np.flatnonzero(_checksums(letters, self.length, self.salt) == self.checksum)
        windows = ((at, letters[at : at + self.length]) for at in candidates.tolist())
        found = [(at, part) for at, part in windows if _digest(part, self.salt) == self.digest]
        if not found:
            return False
        gaps, spaces = _gaps(pieces)

        def is_spaced_alike(at: int, part: str) -> bool:
            missing = [i for i in self.spaces if at + i not in gaps]
            extra = [i for i in range(1, self.length) if at + i in spaces and i not in self.gaps]
            return not any(_space_matters(part[i - 1], part[i]) for i in missing + extra)

        return any(itertools.starmap(is_spaced_alike, found))


@dataclass(frozen=True)
class Notice:
    """Records one forget. It covers what meets all its conditions, or everything if it has none."""

    phrase: Phrase | None = None
    partition: str | None = None
    ids: frozenset[str] | None = None

    def covers(self, data: Any, partition: str, ids: Iterable[str] = ()) -> bool:
        """Returns whether this forget applies. The arguments are those of `Forgotten.covers`."""
        return (
            self.partition in (None, partition)
            and (self.ids is None or any(id in self.ids for id in ids))
            and (self.phrase is None or self.phrase.is_in(data))
        )

    def to_json(self) -> str:
        """Returns the notice as the store keeps it."""
        return json.dumps(dataclasses.asdict(self), default=sorted)

    @classmethod
    def from_json(cls, text: str) -> "Notice":
        """Returns the notice that `to_json` wrote."""
        return from_data(cls, json.loads(text))


@dataclass(frozen=True)
class Forgotten:
    """Holds the forgets since some moment, up to `number`."""

    number: int
    notices: Sequence[Notice]

    def covers(self, data: Any, partition: str, ids: Iterable[str] = ()) -> bool:
        """Returns whether something that began before these forgets must go.

        Args:
          data: its text, in any nesting of strings, mappings, sequences and dataclasses.
          partition: the partition of the request that it came from.
          ids: the entries that it was stored as, or served from.
        """
        ids = tuple(ids)
        return any(notice.covers(data, partition, ids) for notice in self.notices)


def _strings(data: Any) -> Iterator[str]:
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, Mapping):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif dataclasses.is_dataclass(item):
            pending += [getattr(item, field.name) for field in dataclasses.fields(item)]


def _readings(text: str) -> set[str]:
    """Returns the text as it stands, and without its escapes, markup and hyphens at line ends."""
    halves = _ESCAPE.sub(_unescaped, text).encode("utf-16-le", "surrogatepass")
    plain = halves.decode("utf-16-le", "surrogatepass")  # JSON writes some characters as a pair.
    decoded = html.unescape(urllib.parse.unquote(plain))
    readings = {text, plain, decoded, _MARKUP.sub(" ", decoded)}
    return readings | {_HYPHEN_AT_BREAK.sub("", reading) for reading in readings}


def _unescaped(escape: re.Match[str]) -> str:
    """Returns an escape's character. JSON inside JSON has more than one backslash."""
    if character := escape[4]:
        return _CONTROLS.get(character, character)
    return chr(int(escape[1] or escape[2] or escape[3], 16))


def _split(text: str) -> list[str]:
    """Returns the words in one case and Unicode form, alternating with the gaps between them."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return _GAP.split(folded.translate(_ALIKE).replace("i\u0307", "i"))


def _gaps(pieces: Sequence[str]) -> tuple[set[int], set[int]]:
    """Returns the offsets of all gaps, and of those that cannot lie inside a word."""
    gaps = dict(zip(itertools.accumulate(map(len, pieces[::2])), pieces[1::2], strict=False))
    return set(gaps), {offset for offset, gap in gaps.items() if not _SOFT_GAP.search(gap)}


def _space_matters(before: str, after: str) -> bool:
    """Returns whether a space between two characters changes the text.

    It does not beside punctuation, between digits, or in Chinese, Japanese and Korean.
    """
    pair = before + after
    is_wide = any(unicodedata.east_asian_width(character) == "W" for character in pair)
    return pair.isalnum() and not pair.isdigit() and not is_wide


def _digest(letters: str, salt: str) -> str:
    data = letters.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, salt=bytes.fromhex(salt)).hexdigest()


def _checksums(letters: str, length: int, salt: str) -> np.ndarray:
    """Returns, for each window of `length` letters, the sum of their 16-bit hashes."""
    codes = np.frombuffer(letters.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    mixed = (codes + np.uint64(int(salt[:8], 16))) ** 2 * np.uint64(0x9E3779B97F4A7C15)
    sums = np.cumsum(np.insert(mixed >> np.uint64(48), 0, 0), dtype=np.uint16)
    return sums[length:] - sums[:-length]
