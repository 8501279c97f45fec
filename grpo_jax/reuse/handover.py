"""Makes the turns that memory wrote acceptable to the provider that takes a conversation over."""

import re
import secrets
import string

# Nine letters and digits are all that Mistral takes, and other providers take them too.
_CALL_ID = re.compile("mem[A-Za-z0-9]{6}")


def new_call_id() -> str:
    """Returns an id by which a call from memory is known when the agent sends it back."""
    return "mem" + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(6))


def is_from_memory(call_id: object) -> bool:
    return isinstance(call_id, str) and bool(_CALL_ID.fullmatch(call_id))
