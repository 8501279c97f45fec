"""Reads an MCP server's address, with the credentials that it names.

    grpo-jax toolbox --folder=reports
    https://tools.example/mcp --token_env=TOOLS_TOKEN --header_env=X-Team:TOOLS_TEAM

An address names environment variables and never holds their values, so a config can store it.
Each credential is written beside the one URL that receives it.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from grpo_jax.text import MASK, masked
from grpo_jax.types import InputError

HOW_TO_SEND_CREDENTIALS = (
    "Put its token in an environment variable, and name that after the URL, as in "
    '"URL --token_env=VARIABLE". For another header, write --header_env=HEADER:VARIABLE.'
)
_CREDENTIAL = re.compile(
    r"\s--(?:token_env[= ]|header_env[= ](?P<header>[\w-]+):)(?P<variable>\w+)(?![^\s;])", re.ASCII
)


@dataclass(frozen=True)
class Address:
    """An address is a URL with its headers, or a command line with its environment."""

    target: str
    is_url: bool
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    def without_secrets(self, text: str, min_length: int = 4) -> str:
        """Returns `text` without the headers' values, which a server may quote back."""
        secrets = (value.split()[-1] for value in self.headers.values())  # After "Bearer".
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= min_length:
                text = text.replace(secret, MASK)
        return text


def read_address(address: str, others: Iterable[str] = ()) -> Address:
    """Returns the address with its credentials read from the environment.

    A command inherits our environment, without the variables that the addresses in `others` name.
    """
    address = address.strip()
    if not re.match(r"https?://", address, re.IGNORECASE):
        withheld = {found["variable"] for other in others for found in _CREDENTIAL.finditer(other)}
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
        return Address(address, is_url=False, environment=inherited)
    url, *rest = _CREDENTIAL.sub("", address).split()
    if rest:  # It may be a secret, so it is not quoted.
        raise InputError(
            f"The MCP server {masked(url)} has unknown text after its URL. "
            + HOW_TO_SEND_CREDENTIALS
        )
    headers = {}
    for found in _CREDENTIAL.finditer(address):
        value = _variable(found["variable"], url)
        if header := found["header"]:
            headers[header.lower()] = value
        else:
            headers["authorization"] = f"Bearer {value.removeprefix('Bearer ')}"
    return Address(url, is_url=True, headers=headers)


def _variable(name: str, url: str) -> str:
    value = os.environ.get(name, "").strip()
    if value and value.isascii() and value.isprintable():
        return value
    shown = f"{name} " if re.fullmatch(r"[A-Z_]+\d?", name) else ""  # Not a token given by mistake.
    fault = "holds characters that a header cannot" if value else "is not set"
    raise InputError(
        f"The environment variable {shown}for the MCP server {masked(url)} {fault}. "
        + HOW_TO_SEND_CREDENTIALS
    )
