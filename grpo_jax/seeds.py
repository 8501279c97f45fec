"""Seeds derive from what is being sampled, never from a slot or from arrival order."""

import hashlib
import json


def derive(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends on `parts` alone, in any process and on any platform."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
