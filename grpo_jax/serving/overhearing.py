"""Reads the upstream's reply while it is relayed. One that cannot be read is still relayed."""

import contextlib
import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from grpo_jax.clients.openai_wire import error_status
from grpo_jax.serving.chat_wire import ChatWire
from grpo_jax.serving.http import BrokenStream, Refused, Reply
from grpo_jax.serving.turn import Turn
from grpo_jax.serving.wire import EventReader, Fields, Wire

_OPENING_EVENTS = ("response.created", "response.queued", "response.in_progress")


async def peek(reply: Reply) -> tuple[Reply, int | None, str]:
    """Reads just enough of a reply to see whether it is an error, which may be inside a 200.

    Returns the same reply to relay, the error's status or None, and the text that was read.
    """
    rest, read, events = _chunks(reply), bytearray(), EventReader()
    is_stream, is_broken = reply.status == 200 and _is_stream(reply), False
    data: Any = None
    try:
        async for chunk in rest:
            read += chunk
            if is_stream and (data := next(filter(_has_news, list(events.feed(chunk))), None)):
                break
        if not is_stream:
            data = json.loads(read)
    except BrokenStream:
        is_broken = True
    except (ValueError, AttributeError):
        pass

    async def again() -> AsyncIterator[bytes]:
        yield bytes(read)
        if is_broken:
            raise BrokenStream
        async for chunk in rest:
            yield chunk

    status = reply.status if reply.status != 200 else _error_status(data)
    text = json.dumps(data) if is_stream else read.decode(errors="replace")
    return replace(reply, body=again()), status, text


async def overheard(reply: Reply, wire: Wire, turn: Turn) -> Reply:
    """Returns the same reply, and tells `turn` what it says.

    The one change is to a chat completion's id that the tenant has been given before. It gets a
    suffix, so that a rating reaches the right episode.
    """
    if reply.status == 401:
        await turn.refuse_key()
    if reply.status != 200:
        return reply
    if _is_stream(reply):
        chunks = _chunks(reply)
        chunks = _with_own_id(chunks, turn) if isinstance(wire, ChatWire) else chunks
        return replace(reply, body=_overheard_stream(chunks, wire, turn))
    try:
        body = b"".join([chunk async for chunk in _chunks(reply)])
    except BrokenStream:
        return Refused(502, "upstream_broke_off", "The upstream's reply was cut short.").reply
    with contextlib.suppress(Exception):
        await _note_key(data := json.loads(body), turn)
        heard = wire.read(data)
        if isinstance(wire, ChatWire) and (id := await _own_id(heard.id, turn)) != heard.id:
            heard, body = replace(heard, id=id), json.dumps(data | {"id": id}).encode()
        await turn.overhear(heard)
    return replace(reply, body=body)


async def _overheard_stream(
    chunks: AsyncIterator[bytes], wire: Wire, turn: Turn
) -> AsyncIterator[bytes]:
    events, listener, is_readable = EventReader(), wire.listener(), True

    async def read(chunk: bytes) -> None:
        nonlocal is_readable
        try:
            for event in events.feed(chunk) if is_readable else ():
                await _note_key(event, turn)
                if heard := listener.hear(event):
                    await turn.overhear(heard)
        except Exception:
            is_readable = False
            turn.hear(None)

    async for chunk in chunks:
        await read(chunk)
        yield chunk
    await read(b"\n\n")  # Some servers leave out the last event's blank line.


async def _with_own_id(chunks: AsyncIterator[bytes], turn: Turn) -> AsyncIterator[bytes]:
    """Yields a chat stream, with a new id in each chunk if its own has been given before."""
    rest, given, own = b"", "", ""
    async for chunk in chunks:
        if given and own == given:
            yield chunk
            continue
        *lines, rest = (rest + chunk).split(b"\n")
        for i, line in enumerate(lines):
            if event := _event_with_id(line):
                given = given or str(event["id"])
                own = own or await _own_id(given, turn)
                if own != given:
                    lines[i] = f"data: {json.dumps(event | {'id': own})}".encode()
        passed = b"".join(line + b"\n" for line in lines)
        if given and own == given:
            passed, rest = passed + rest, b""
        yield passed
    yield rest


def _event_with_id(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, AttributeError):
        if line.startswith(b"data:") and (event := json.loads(line[5:])).get("id"):
            return event
    return None


async def _own_id(given: str, turn: Turn) -> str:
    if not given or await turn.claim(given):
        return given
    return f"{given}-{secrets.token_hex(12)}"


async def _note_key(data: Any, turn: Turn) -> None:
    """Reads the verdict on the key from a 200, which may hold an error or a gateway's own page."""
    if (status := _error_status(data)) == 401:
        await turn.refuse_key()
    elif status is None and data.keys() & {"choices", "output", "response"}:
        turn.accept_key()


def _error_status(data: Any) -> int | None:
    is_event = isinstance(data, dict) and data.get("type") == "response.failed"
    return error_status(data["response"] if is_event else data)


def _has_news(event: Fields) -> bool:
    return event.get("type") not in _OPENING_EVENTS and (
        event.get("choices") != [] or "error" in event
    )


def _is_stream(reply: Reply) -> bool:
    return "text/event-stream" in dict(reply.headers).get("content-type", "")


async def _chunks(reply: Reply) -> AsyncIterator[bytes]:
    if isinstance(reply.body, bytes):
        yield reply.body
    else:
        async for chunk in reply.body:
            yield chunk
