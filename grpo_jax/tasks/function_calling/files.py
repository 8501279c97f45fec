"""Reads cases in the format of the Berkeley Function Calling Leaderboard (BFCL), and makes some up.

A case has `id`, `question` and `function`. Its `ground_truth` stands in the case itself, or under
its id in `possible_answer/SAME_NAME`. It lists the calls, with the values that pass for each
parameter; "" allows leaving one out. [] means that no call fits, which is the default in a file
with `irrelevance` in its name.
"""

import itertools
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jsonschema
import pydantic

from grpo_jax.data.records import checked, read_records, write_json_lines
from grpo_jax.records import from_data, to_data
from grpo_jax.tasks.suite import existing
from grpo_jax.types import InputError, Task, Tool

_ANSWERS = "possible_answer"
# The leaderboard's folder has these too. They need code to run, or another language's literals.
_OTHER_KINDS = ("multi_turn", "memory", "web_search", "format_sensitivity", "java", "_relevance")
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_NO_CALL_FITS = "irrelevance"
_DEPTH = 4  # Of the deepest field that is checked, as in question.0.0.role.

Expected = dict[str, dict[str, list[Any]]]  # {tool: {parameter: the values that pass}}

# The values of the sample cases.
_VERBS = ("order", "return", "reserve", "count")
_GOODS = ("lamps", "desks", "chairs", "rugs", "clocks", "shelves", "mirrors", "stools", "vases")
_TOWNS = ("Ashby", "Brook", "Corve", "Dunmere")
_PARAMETERS = {
    "type": "dict",
    "properties": {
        "amount": {"type": "integer"},
        "town": {"type": "string"},
        "speed": {"type": "string", "enum": ["slow", "fast"]},
    },
    "required": ["amount", "town"],
}


class _CaseMessage(pydantic.BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class _Function(pydantic.BaseModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class _Question(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    question: list[list[_CaseMessage]]
    function: list[_Function]


class _Answer(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    ground_truth: list[Expected]


def locate(path: str) -> tuple[list[Path], list[Path]]:
    """Returns the files of cases at `path`, and those of kinds that cannot be scored here."""
    given = existing(path, "nothing", "a folder of BFCL's files, or one")
    if given.is_file():
        return [given], []
    files = sorted([*given.glob("[!.]*.json"), *given.glob("[!.]*.jsonl")])
    others = [f for f in files if "BFCL" in f.name and any(k in f.name for k in _OTHER_KINDS)]
    if len(others) == len(files):
        raise InputError(f"{given} holds no .json or .jsonl file of single-turn cases.")
    return [file for file in files if file not in others], others


def read_cases(files: Sequence[Path]) -> Iterator[Task]:
    """Yields each case as a task, whose family is its file's name.

    The prompt is empty if the case is a longer conversation.
    """
    places: dict[str, str] = {}
    for file in files:
        answers: dict[str, dict[str, Any]] = {}
        if (answer_file := file.parent / _ANSWERS / file.name).exists():
            for place, record in read_records(answer_file):
                answer = checked(_Answer, place, record, _DEPTH)
                if answers.setdefault(answer.id, record) is not record:
                    raise InputError(f"{place}: {answer.id!r} already has an answer.")
        for place, record in read_records(file):
            question = checked(_Question, place, record, _DEPTH)
            if question.id in places:
                raise InputError(f"{place}: {places[question.id]} has the id {question.id!r} too.")
            places[question.id] = place
            record = answers.get(question.id, record)
            if "ground_truth" in record:
                expected = checked(_Answer, place, record, _DEPTH).ground_truth
            elif _NO_CALL_FITS in file.name:
                expected = []
            else:
                raise InputError(
                    f"{place}: there is no ground_truth for {question.id!r}, here or in "
                    f"{_ANSWERS}/{file.name}. Give [] where no call fits."
                )
            yield _task(place, file.stem, question, expected)


def declare(tools: Sequence[Tool], system: str = "") -> dict[str, str]:
    """Returns the context of a task with these tools, and perhaps a system prompt of its own."""
    context = {"tools": json.dumps(list(map(to_data, tools)), ensure_ascii=False)}
    return context | ({"system": system} if system else {})


def tools_of(task: Task) -> dict[str, Tool]:
    """Returns the tools that `declare` put in a task's context, by name."""
    tools = (from_data(Tool, tool) for tool in json.loads(task.context["tools"]))
    return {tool.name: tool for tool in tools}


def _task(place: str, category: str, question: _Question, expected: Sequence[Expected]) -> Task:
    tools = [_tool(place, function) for function in question.function]
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError(f"{place}: two functions have one name, once dots become underscores.")
    turns = [turn for exchange in question.question for turn in exchange]
    system = "\n".join(turn.content for turn in turns if turn.role == "system")
    spoken = [turn for turn in turns if turn.role != "system"]
    prompt = spoken[0].content if [turn.role for turn in spoken] == ["user"] else ""
    calls = [[_tool_name(name), values] for call in expected for name, values in call.items()]
    context = declare(tools, system)
    return Task(question.id, prompt, context, category, calls, calls_needed=len(calls))


def _tool(place: str, function: _Function) -> Tool:
    parameters = {"type": "object", "properties": {}} | _json_schema(function.parameters)
    try:
        jsonschema.Draft202012Validator.check_schema(parameters)
    except jsonschema.SchemaError as error:
        raise InputError(f"{place}: the parameters of {function.name}: {error.message}.") from None
    defined = {f"#/{at}/{x}" for at in ("$defs", "definitions") for x in parameters.get(at, ())}
    if missing := set(re.findall(r'"\$ref": "(.*?)"', json.dumps(parameters))) - defined:
        raise InputError(f"{place}: the parameters of {function.name} lack {min(missing)}.")
    return Tool(_tool_name(function.name), function.description, parameters, replayable=True)


def _tool_name(name: str) -> str:
    """Replaces the dots in a name, since OpenAI's API allows none."""
    return name.replace(".", "_")


def _json_schema(schema: Any) -> Any:
    """Converts the Python type names that BFCL uses (dict, float, tuple, any) to JSON Schema."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if schema.get("type") == "any":
        del schema["type"]
    if isinstance(schema.get("type"), str):
        schema["type"] = _JSON_TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {k: _json_schema(v) for k, v in schema["properties"].items()}
    return schema


def write_sample_cases(folder: Path, seed: int) -> None:
    """Writes the categories simple, multiple, parallel and irrelevance."""
    rng = random.Random(seed)
    files: dict[str, list[dict[str, Any]]] = {}
    for verb, goods in itertools.product(_VERBS, _GOODS):
        other = rng.choice([other for other in _VERBS if other != verb])
        for category in rng.sample(["simple", "multiple", "parallel", "irrelevance"], 2):
            count = 2 if category == "parallel" else 1
            wanted = [(rng.randint(2, 99), town) for town in rng.sample(_TOWNS, count)]
            parts = " and ".join(f"{amount} {goods} in {town}" for amount, town in wanted)
            request = f"Please {'paint' if category == 'irrelevance' else verb} {parts}."
            offered = sorted([verb, other]) if category == "multiple" else [verb]
            id = f"{category}_{verb}_{goods}"
            functions = [
                {"name": f"{goods}.{v}", "description": f"{v} {goods}", "parameters": _PARAMETERS}
                for v in offered
            ]
            question = [[{"role": "user", "content": request}]]
            case = {"id": id, "question": question, "function": functions}
            files.setdefault(f"{category}.json", []).append(case)
            if category != "irrelevance":
                calls = [
                    {f"{goods}.{verb}": {"amount": [amount], "town": [town], "speed": ["", "slow"]}}
                    for amount, town in wanted
                ]
                answer = {"id": id, "ground_truth": calls}
                files.setdefault(f"possible_answer/{category}.json", []).append(answer)
    for name, records in files.items():
        write_json_lines(folder / name, records)
