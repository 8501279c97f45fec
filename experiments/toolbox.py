"""Serves tools over MCP: on standard input and output, or with --port at /mcp on 127.0.0.1.

grpo-jax toolbox --folder=reports --database=shop.sqlite --sandbox [--config.sandbox.FIELD=VALUE]
grpo-jax toolbox --port=8100 --search_url=http://localhost:8888 --pages

Maths is always served, and every other tool only if its flag is given. See docs/environments.md.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.types import InputError

_PORT = flags.DEFINE_integer("port", None, "For streamable HTTP. 0 takes a free one.", 0, 65535)
_SEARCH = flags.DEFINE_string("search_url", None, "A SearXNG server.")
_PAGES = flags.DEFINE_bool("pages", False, "Read web pages at public addresses.")
_PRIVATE = flags.DEFINE_list("allow_private", [], "And in these networks, such as 10.1.0.0/16.")
_FOLDERS = flags.DEFINE_multi_string("folder", [], "Read the documents in it. It may be repeated.")
_VISION = flags.DEFINE_string("vision_model", "", "Answers questions about the folders' images.")
_VISION_URL = flags.DEFINE_string("vision_url", "", "Its OpenAI-compatible API.")
_VISION_KEY = flags.DEFINE_string("vision_key_env", "", "The environment variable with its key.")
_DATABASE = flags.DEFINE_string("database", None, "A SQLite file, which is only read.")
_SANDBOX = flags.DEFINE_bool("sandbox", False, "Run Python in the sandbox.")
_SECONDS = flags.DEFINE_float("seconds", 20, "For a search, download, parse or query.", 0.001, 3600)
_MEGABYTES = flags.DEFINE_float("max_mb", 20, "A larger page or file is refused.", 0.001, 1000)
_PART = flags.DEFINE_integer("part_chars", 4000, "Of a page or document, in one result.", 1)


def main(words: list[str], overrides: dict[str, str]) -> None:
    if _PRIVATE.value and not _PAGES.value:
        raise InputError("--allow_private is for --pages.")
    if (_VISION.value or _VISION_URL.value) and not _FOLDERS.value:
        raise InputError("A vision model needs a --folder of images.")
    if not all(_SANDBOX.value and name.startswith("sandbox.") for name in overrides):
        raise InputError("Only --config.sandbox.FIELD applies, and only with --sandbox.")
    # Imported late, so that --help need not wait for the SDK.
    from grpo_jax.tools.functions import FunctionEnvironment, FunctionTool
    from grpo_jax.tools.toolbox import serve

    tools = [FunctionTool(function) for function in _functions(overrides)]
    asyncio.run(serve(FunctionEnvironment(tools), _PORT.value))


def _functions(overrides: dict[str, str]) -> list[Callable[..., Any]]:
    from grpo_jax.tools.searxng import SearxNG
    from grpo_jax.tools.toolbox import computing, documents, pages
    from grpo_jax.tools.toolbox import computing as maths
    from grpo_jax.tools.toolbox import documents as conversion
    from grpo_jax.tools.toolbox import pages as addresses

    seconds = _SECONDS.value
    limits = conversion.ReadLimits(seconds, round(_MEGABYTES.value * 1e6), _PART.value)
    functions: list[Callable[..., Any]] = [maths.calculate]
    if _SEARCH.value:
        functions.append(pages.Search(SearxNG(_SEARCH.value, seconds=seconds)).search_web)
    if _PAGES.value:
        guard = addresses.AddressGuard(addresses.read_networks(_PRIVATE.value))
        functions.append(pages.PageReader(guard, limits).read_page)
    if _FOLDERS.value:
        files = documents.Documents(_FOLDERS.value, limits)
        functions += [files.list_files, files.read_document]
    if _VISION.value or _VISION_URL.value:
        from grpo_jax.tools.toolbox.documents import Vision

        vision = Vision(files, _VISION.value, _VISION_URL.value, _VISION_KEY.value, seconds)
        functions.append(vision.look_at_image)
    if _DATABASE.value:
        sql = computing.Sql(_DATABASE.value, seconds)
        functions += [sql.describe_sql, sql.query_sql]
    if _SANDBOX.value:
        from grpo_jax.runs.config import from_fields
        from grpo_jax.tools.python import build_sandbox

        functions.append(computing.Python(build_sandbox(from_fields(overrides))).run_python)
    return functions


def run() -> None:
    launch(main, __doc__)


if __name__ == "__main__":
    run()
