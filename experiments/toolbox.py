"""Serves tools over MCP: on standard input and output, or with --port at /mcp on 127.0.0.1.

grpo-jax toolbox --folder=reports --database=shop.sqlite --sandbox [--config.sandbox.FIELD=VALUE]
grpo-jax toolbox --port=8100 --search_url=http://localhost:8888 --pages

  calculate                    always          arithmetic, exact where it can be
  search_web                   --search_url    five hits, each with a title, address and snippet
  read_page                    --pages         a web page or an online document, as text
  list_files, read_document    --folder        text, HTML, PDF, CSV, .docx, .xlsx and .pptx
  look_at_image                --vision_model  a PNG, JPEG, GIF or WebP file in the folders
  describe_sql, query_sql      --database      one SELECT: 50 rows, and 40 characters of each cell
  run_python                   --sandbox       Python, in a new sandboxed interpreter for each call

A page's text can instruct the model, and a URL can carry data out. So do not give one agent both
--pages and files or a database that must stay private.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from absl import flags

from grpo_jax.experiments.launch import launch
from grpo_jax.types import InputError

_PORT = flags.DEFINE_integer("port", None, "Serve HTTP on this port. 0 takes a free one.", 0, 65535)
_SEARCH = flags.DEFINE_string("search_url", None, "The URL of a SearXNG server to search with.")
_PAGES = flags.DEFINE_bool("pages", False, "Read web pages at public addresses.")
_PRIVATE = flags.DEFINE_list("allow_private", [], "Also read these networks, such as 10.1.0.0/16.")
_FOLDERS = flags.DEFINE_multi_string("folder", [], "Read this folder's documents. May be repeated.")
_VISION = flags.DEFINE_string("vision_model", "", "The model that looks at the folders' images.")
_VISION_URL = flags.DEFINE_string("vision_url", "", "The vision model's OpenAI-compatible API.")
_VISION_KEY = flags.DEFINE_string("vision_key_env", "", "The variable with the vision model's key.")
_DATABASE = flags.DEFINE_string("database", None, "A SQLite file, which is only read.")
_SANDBOX = flags.DEFINE_bool("sandbox", False, "Run Python in the sandbox.")
_SECONDS = flags.DEFINE_float(
    "seconds", 20, "The time limit of each search, download, parse or query.", 0.001, 3600
)
_MEGABYTES = flags.DEFINE_float(
    "max_mb", 20, "Refuse a page or file larger than this.", 0.001, 1000
)
_PART = flags.DEFINE_integer("part_chars", 4000, "Split a longer text into parts of this size.", 1)


def main(words: list[str], overrides: dict[str, str]) -> None:
    """Checks the flags, and serves the tools that they ask for."""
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

    seconds = _SECONDS.value
    limits = documents.ReadLimits(seconds, round(_MEGABYTES.value * 1e6), _PART.value)
    functions: list[Callable[..., Any]] = [computing.calculate]
    if _SEARCH.value:
        functions.append(pages.Search(SearxNG(_SEARCH.value, seconds=seconds)).search_web)
    if _PAGES.value:
        guard = pages.AddressGuard(pages.read_networks(_PRIVATE.value))
        functions.append(pages.PageReader(guard, limits).read_page)
    if _FOLDERS.value:
        files = documents.Documents(_FOLDERS.value, limits)
        functions += [files.list_files, files.read_document]
    if _VISION.value or _VISION_URL.value:
        endpoint = _VISION.value, _VISION_URL.value, _VISION_KEY.value
        functions.append(documents.Vision(files, *endpoint, seconds).look_at_image)
    if _DATABASE.value:
        sql = computing.Sql(_DATABASE.value, seconds)
        functions += [sql.describe_sql, sql.query_sql]
    if _SANDBOX.value:
        from grpo_jax.runs.config import from_fields
        from grpo_jax.tools.python import build_sandbox

        functions.append(computing.Python(build_sandbox(from_fields(overrides))).run_python)
    return functions


if __name__ == "__main__":
    launch(main)
