"""Starts a command: parses its flags, sets up logging, and prints a user's error in one line."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from absl import app, flags

from grpo_jax.memory.location import hide_password_from_ps
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET, WASTE_BUDGET
from grpo_jax.text import masked
from grpo_jax.types import InputError, Stopped, StoreUnavailable, os_errors_as

flags.disclaim_key_flags()  # Flags that are defined here belong to the calling command's help.

_OVERRIDE = "--config."

# (words after the command, config overrides)
Main = Callable[[list[str], dict[str, str]], None]


def launch(main: Main) -> NoReturn:
    """Runs a command's `main` and exits.

    The docstring of its module is the help. The module's `MAX_WORDS` limits the positional
    arguments: there are none by default, and None allows any number.
    """
    if any("postgres" in argument for argument in sys.argv):
        hide_password_from_ps()
    command = sys.modules[main.__module__]
    words = getattr(command, "MAX_WORDS", 0)
    overrides: dict[str, str] = {}

    def parse(argv: list[str]) -> list[str]:
        others, arguments = [], iter(argv)
        for argument in arguments:
            if argument in ("--help", "-h"):
                print(command.__doc__, flags.FLAGS.module_help(command), sep="\n")
                sys.exit(0)
            elif argument.startswith(_OVERRIDE):
                name, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
                overrides[name] = value if equals else next(arguments, "")
            else:
                others.append(argument)
        return app.parse_flags_with_usage(others)

    def guarded(argv: list[str]) -> None:
        _quieten_libraries()
        _mask_output()
        try:
            if words is not None and len(argv) > 1 + words:
                raise InputError(f"Unexpected argument {argv[-1]!r}. See --help.")
            main(argv[1:], overrides)
        except (InputError, StoreUnavailable) as error:
            sys.exit(f"Error: {masked(str(error))}")
        except Stopped as stopped:
            print(stopped, file=sys.stderr)
            sys.exit(128 + stopped.signal)
        except KeyboardInterrupt:
            print("Interrupted. A training run resumes under the same command.", file=sys.stderr)
            sys.exit(130)

    app.run(guarded, flags_parser=parse)


def define_budgets() -> list[flags.FlagHolder[float]]:
    """Defines --error_budget, --waste_budget and --audit_rate, and returns them in that order."""
    shares = {
        "error_budget": (ERROR_BUDGET, "reused episodes that may get a wrong turn"),
        "waste_budget": (WASTE_BUDGET, "look-ups' reads that may be wasted; 0 is off"),
        "audit_rate": (AUDIT_RATE, "episodes that go to the model as a check"),
    }
    return [
        flags.DEFINE_float(name, default, f"The share of {what}.", 0, 1)
        for name, (default, what) in shares.items()
    ]


def write_json(path: str | None, content: Any) -> None:
    """Writes a command's results to `path`, if the user gave one."""
    if path:
        with os_errors_as(f"Cannot write {path}"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(json.dumps(content, indent=1) + "\n")


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def _mask_output() -> None:
    """Masks the secrets of URLs in every library's log lines, and in a crash's traceback."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_MaskingFormatter())
    sys.excepthook = lambda *error: sys.stderr.write(
        masked("".join(traceback.format_exception(*error)))
    )


def _quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    logging.basicConfig(level=logging.WARNING, force=True)
    logging.getLogger("absl").setLevel(logging.ERROR)
    logging.getLogger("grpo_jax").setLevel(logging.INFO)
