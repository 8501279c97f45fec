"""Talks to an environment that is served by the OpenEnv protocol, without the `openenv` package.

    GET /schema        the JSON Schema of an action
    GET /metadata      the environment's description
    GET /NAME/splits   the splits of its own tasks, if it lists any
    WebSocket /ws      one session, which has its own instance of the environment

A session takes `{"type": "reset" or "step", "data": {...}}`, and replies with an observation, a
reward and `done`, or with an error. The HTTP routes of those names keep no state, so they are not
used. A server allows a fixed number of sessions, one by default, and says so only by refusing one.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import anyio
import httpx
import pydantic
import websockets

from grpo_jax.text import clip, masked, printable
from grpo_jax.tools.functions import ToolError
from grpo_jax.types import InputError

_ADDRESS = re.compile(
    r"(?:http|ws)(?P<rest>s?://\S+?)(?:/ws)?/*(?:\s+--token_env[= ](?P<key>\w+))?"
)
_MAX_SESSIONS = 128  # Ours at one time, whatever the server allows.
_MAX_REPLY_BYTES = 64_000_000
_START_SECONDS = 120.0  # For a free session, and for the environment to start and reset.
_RETRY_SECONDS = 0.05
_QUOTED_CHARS = 300

_Reply = TypeVar("_Reply")

_log = logging.getLogger(__name__)


class Outcome(pydantic.BaseModel):
    """Holds the reply to a reset or a step."""

    observation: dict[str, Any] = {}
    reward: pydantic.FiniteFloat | None = None
    done: bool = False
    metadata: dict[str, Any] | None = None


class Split(pydantic.BaseModel):
    """Describes one split of an environment's own tasks, which `reset(split, index)` chooses."""

    name: str
    type: str = ""  # "train", "validation" or "test".
    num_tasks: int = 0


class _Schemas(pydantic.BaseModel):
    action: dict[str, Any]


class _Metadata(pydantic.BaseModel):
    description: str = ""


class _Count(pydantic.BaseModel):
    num_tasks: int


class Refused(ToolError):
    """Reports the server's error for one message. `details` has its "code"."""

    def __init__(self, details: Mapping[str, Any]) -> None:
        faults = [
            ": ".join([*map(str, fault.get("loc", ())), str(fault.get("msg"))])
            for fault in details.get("errors") or ()
        ]
        super().__init__("; ".join(faults) or str(details.get("message")))
        self.details = details


class Connection:
    """Holds one session.

    Attributes:
      lost: why the session can no longer be used, or "".
    """

    def __init__(self, socket: websockets.ClientConnection) -> None:
        self._socket, self.lost = socket, ""

    async def ask(self, kind: str, data: Mapping[str, Any]) -> Outcome:
        """Sends a "reset" or a "step", and returns its outcome, or raises `ToolError`."""
        self.lost = "the environment did not reply in time"  # It stands if this is cancelled.
        try:
            with contextlib.suppress(websockets.ConnectionClosed):  # It may have said why.
                await self._socket.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(await self._socket.recv())
            is_error = reply["type"] == "error"
            found = Refused(reply["data"]) if is_error else Outcome.model_validate(reply["data"])
        except websockets.ConnectionClosed as closed:
            self.lost = f"the environment closed the session ({closed})"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self.lost = f"the environment's reply is not OpenEnv's ({_quoted(error)})"
        else:
            self.lost = ""
            if isinstance(found, Refused):
                raise found
            return found
        raise ToolError(self.lost)


class OpenEnvServer:
    """Opens sessions on a server, and makes episodes wait while it has none free.

    Args:
      address: the server's URL, and perhaps " --token_env=VARIABLE" for a bearer token.
    """

    def __init__(self, address: str) -> None:
        if not (found := _ADDRESS.fullmatch(address.strip())):
            raise InputError(
                "data.openenv takes a URL such as http://127.0.0.1:8000, and perhaps "
                '" --token_env=VARIABLE" after it.'
            )
        self._rest, self._headers = found["rest"], {}
        self.name = f"The OpenEnv server {masked('http' + self._rest)}"
        if found["key"]:
            token = os.environ.get(found["key"], "").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise InputError(
                    f"{self.name} has no token in the variable that --token_env names."
                )
            self._headers["Authorization"] = f"Bearer {token}"
        self._seats = anyio.CapacityLimiter(_MAX_SESSIONS)
        self._admitted = 0.0  # When the server last gave us a session, or got one back.
        self._open = 0

    def action(self) -> dict[str, Any]:
        """Returns the JSON Schema of an action."""
        return self._read("schema", _Schemas).action

    def description(self) -> str:
        """Returns what the environment says of itself."""
        return self._read("metadata", _Metadata).description.strip()

    def splits(self) -> list[Split]:
        """Returns the splits of an environment that lists its tasks, as only some do."""
        for name in self._read("list_environments", list[str], [])[:1]:
            found = self._read(f"{name}/splits", list[Split], [])
            for split in found:
                asked = {"split": split.name}
                split.num_tasks = self._read(f"{name}/num_tasks", _Count, None, asked).num_tasks
            return found
        return []

    def _read(
        self, route: str, kind: type[_Reply], default: _Reply | None = None, body: Any = None
    ) -> _Reply:
        """Returns the reply at a route, or any `default` if the server has no such route."""
        method, url = "POST" if body else "GET", f"http{self._rest}/{route}"
        try:
            reply = httpx.request(
                method, url, json=body, headers=self._headers, timeout=_START_SECONDS
            )
            if reply.status_code in (404, 501) and default is not None:
                return default
            return pydantic.TypeAdapter(kind).validate_json(reply.raise_for_status().content)
        except httpx.HTTPStatusError as error:
            cause = f"it replied with status {error.response.status_code}"
            if error.response.status_code in (401, 403):
                cause += '. Name its token after the URL, as in "URL --token_env=VARIABLE"'
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = _quoted(error)
        except pydantic.ValidationError:
            cause = "its reply is not OpenEnv's"
        raise InputError(
            f"{self.name} gave no /{printable(route)}: {cause}. Check that it runs, and that "
            "data.openenv is the URL of its root."
        )

    @contextlib.asynccontextmanager
    async def session(self, reset: Mapping[str, Any]) -> AsyncIterator[tuple[Connection, Outcome]]:
        """Opens a session and resets it with these arguments. Gives it, with the first outcome.

        A failure here is none of the model's doing, so it raises `InputError` and stops the run.
        """
        asked = time.monotonic()
        while True:
            async with self._seats, contextlib.AsyncExitStack() as cleanup:
                try:
                    async with asyncio.timeout(_START_SECONDS):
                        connection = Connection(await cleanup.enter_async_context(self._connect()))
                        first = await connection.ask("reset", reset)
                except (ToolError, OSError, websockets.WebSocketException) as error:
                    if not (isinstance(error, Refused) and self._is_full(error, asked)):
                        raise InputError(
                            f"{self.name} could not start an episode with {dict(reset)}: "
                            f"{_quoted(error)}"
                        ) from None
                else:
                    self._open += 1
                    try:
                        yield connection, first
                        return
                    finally:
                        self._open, self._admitted = self._open - 1, time.monotonic()
            # The server frees a session a moment after we close it, or another client holds it.
            await asyncio.sleep(_RETRY_SECONDS)

    def _connect(self) -> websockets.connect:
        # It answers the server's pings in the background. It sends none, since an environment
        # that blocks its server's loop could not answer them.
        return websockets.connect(
            f"ws{self._rest}/ws",
            additional_headers=self._headers,
            open_timeout=None,
            close_timeout=1,
            ping_interval=None,
            max_size=_MAX_REPLY_BYTES,
        )

    def _is_full(self, refused: Refused, asked: float) -> bool:
        """Returns whether a session was refused for want of a free one, and notes the limit."""
        if refused.details.get("code") != "CAPACITY_REACHED":
            return False
        limit = refused.details.get("max_sessions")
        if isinstance(limit, int) and 0 < limit < self._seats.total_tokens:
            self._seats.total_tokens = limit
            _log.warning(
                "%s allows %d session(s) at a time, so episodes wait their turn. They are sampled "
                "faster together: raise its max_concurrent_envs if you can.",
                self.name,
                limit,
            )
        if not self._open and time.monotonic() - max(asked, self._admitted) > _START_SECONDS:
            raise InputError(
                f"{self.name} has had no free session for {_START_SECONDS:g} s. Stop its other "
                "clients, restart it, or raise its max_concurrent_envs."
            )
        return True


def _quoted(error: BaseException) -> str:
    """Returns an error as one line that is safe to print."""
    return printable(clip(masked(str(error) or type(error).__name__), _QUOTED_CHARS))
