"""Has any OpenAI-compatible model write ART-E-style questions about a maildir.

grpo-jax questions --mail=DIR/maildir --out=DIR/questions.jsonl --mails=500 \\
    --config.remote.model=NAME --config.remote.base_url=URL
"""

import asyncio
import json
from pathlib import Path

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.runs.config import from_fields
from grpo_jax.types import InputError, Options, os_errors_as

_MAIL = flags.DEFINE_string("mail", None, "The mail: a folder, an archive or one file.")
_OUT = flags.DEFINE_string("out", None, "The new JSON Lines file to write, beside the mail.")
_MAILS = flags.DEFINE_integer("mails", 100, "How many mails to send to the model.", 1)


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Writes the questions to `--out`."""
    if not (_MAIL.value and _OUT.value):
        raise InputError("Give --mail and --out.")
    config, out = from_fields(overrides), Path(_OUT.value).expanduser()
    if out.exists() or not out.absolute().parent.is_dir():
        raise InputError(f"{out} must be a new file, in a folder that exists.")
    # Imported late, so that --help need not wait for JAX.
    from grpo_jax.clients.costs import Cached
    from grpo_jax.tasks.art_e import warn_unless_beside, write_questions
    from grpo_jax.tasks.suite import cache_dir
    from grpo_jax.training.remote import remote_client

    warn_unless_beside(out, _MAIL.value)
    identity = [config.remote.model, config.remote.base_url]
    model = Cached(remote_client(config), identity, Path(cache_dir(config)) / "questions.sqlite")
    options = Options(config.remote.max_tokens, temperature=0.0, seed=config.seed)
    rows, asked = asyncio.run(write_questions(model, options, _MAIL.value, _MAILS.value))
    if not rows:
        raise InputError(f"The model wrote no usable question for any of {asked} mails.")
    with os_errors_as(f"Cannot write {out}"):
        out.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    print(f"Wrote {len(rows)} questions. The other {asked - len(rows)} mails gave no usable one.")


if __name__ == "__main__":
    launch(main)
