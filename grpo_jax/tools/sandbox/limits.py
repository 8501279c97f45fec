"""What one episode's code may use."""

import math
from dataclasses import asdict, dataclass

from grpo_jax.types import InputError

_LEAST_MEMORY_MB = 64  # Python itself needs most of this.


@dataclass(frozen=True)
class Limits:
    seconds: float = 5.0  # Of one call, without its waits in the queue and for tools.
    memory_mb: int = 1024  # The address space of each process.
    processes: int = 8  # At one time, with threads and the interpreter itself.
    disk_mb: int = 16  # Of the episode's /tmp, the only place it can write to.
    output_chars: int = 600  # Of what one call prints and returns.
    tool_calls: int = 1000  # In one call.

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"The sandbox's {name} must be above 0, not {value}.")
        if self.memory_mb < _LEAST_MEMORY_MB:
            raise InputError(f"The sandbox's memory_mb must be at least {_LEAST_MEMORY_MB}.")
