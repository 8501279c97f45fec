"""Runs an episode's pieces of code in one namespace, as a notebook would."""

import _ast
import _thread
import contextlib
import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from types import FrameType, ModuleType

CHANNEL = 3  # A socket with one JSON message a line.
_FILE = "<code>"  # The origin follows it.


class ToolError(Exception):
    """Reports a tool's failure to the code that called it."""


class _Timeout(BaseException):
    """Ends a call that ran too long. It is no `Exception`, so `except Exception` misses it."""


def warm_up() -> None:
    """Triggers Python's first-use setup in the worker, so that no episode pays for it."""
    for _ in range(50):  # Until it has specialised the bytecode too.
        json.loads(json.dumps(_run("def f(x): [x]\nf(1)", "", {}, 0, 0)))
    signal.signal(signal.SIGALRM, _raise_timeout)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True, errors="replace")


def serve(seconds: float, output_chars: int) -> None:
    """Runs each piece of code that arrives on the channel, and sends back its outcome."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    _send("ready")
    while request := _receive():
        if "tools" in request:
            vars(main).update(_functions(request["tools"]), ToolError=ToolError)
        _send(_run(request["code"], request["origin"], vars(main), seconds, output_chars))


def _run(code: str, origin: str, names: dict, seconds: float, output_chars: int) -> dict:
    called: set[tuple[str, str]] = set()
    error, pid = "", os.getpid()

    def note(frame: FrameType, event: str, _: object) -> None:
        file, name = frame.f_code.co_filename, frame.f_code.co_qualname
        if event == "call" and file.startswith(_FILE) and file != _FILE and name.isidentifier():
            called.add((file.removeprefix(_FILE), name))

    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            sys.setprofile(note if origin else None)
            if (value := _execute(code, _FILE + origin, names)) is not None:
                print(repr(value)[: output_chars + 1])
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.setprofile(None)
    except _Timeout:
        error = f"Timeout after {seconds:g} s."
    except SystemExit as ended:
        error = _describe(ended) if ended.code else ""
    except BaseException as raised:
        error = _describe(raised)
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    if os.getpid() != pid:  # The code forked, and its copy has come this far.
        os._exit(0)
    return {"error": error, "called": sorted(called)}


def _execute(code: str, file: str, names: dict) -> object:
    """Returns the value of the last statement, if that is an expression."""
    tree = compile(code, file, "exec", _ast.PyCF_ONLY_AST)
    assert isinstance(tree, _ast.Module)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, _ast.Expr):
        exec(compile(tree, file, "exec"), names)
        return None
    del tree.body[-1]
    before, expression = compile(tree, file, "exec"), _ast.Expression(last.value)
    value = compile(expression, file, "eval")
    exec(before, names)
    return eval(value, names)


def _describe(error: BaseException) -> str:
    """Returns a traceback in one line: the error, and the innermost place in the model's code."""
    place, trace = "", error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        if code.co_filename.startswith(_FILE):
            function = f", in {code.co_name}" if code.co_name.isidentifier() else ""
            place = f" (line {trace.tb_lineno}{function})"
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and not place:
        message, place = error.msg, f" (line {error.lineno})" if error.lineno else ""
    else:
        message = str(error)
    message = message if len(message) <= 120 else message[:120] + "..."
    return ": ".join(filter(None, [type(error).__name__, message])) + place


def _functions(tools: dict[str, list[str]]) -> dict[str, Callable[..., object]]:
    lock = _thread.allocate_lock()

    def function(name: str, parameters: list[str]) -> Callable[..., object]:
        def call(*values: object, **named: object) -> object:
            if len(values) > len(parameters) or named.keys() & set(parameters[: len(values)]):
                raise TypeError(f"the call is {name}({', '.join(parameters)})")
            arguments = json.dumps(dict(zip(parameters, values, strict=False)) | named)
            with lock:
                return _call_tool(name, arguments)

        call.__name__ = call.__qualname__ = name
        return call

    return {re.sub(r"\W", "_", name): function(name, listed) for name, listed in tools.items()}


def _call_tool(name: str, arguments: str) -> object:
    """Has the host call a tool, with the code's timer stopped, and returns the result."""
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    _send({"tool": name, "arguments": arguments})
    reply = _receive()
    signal.setitimer(signal.ITIMER_REAL, left)
    if reply["is_error"]:
        raise ToolError(reply["content"].removeprefix("Error: "))
    try:
        return json.loads(reply["content"])
    except ValueError:
        return reply["content"]


def _send(message: object) -> None:
    unsent = json.dumps(message).encode() + b"\n"
    while unsent:
        unsent = unsent[os.write(CHANNEL, unsent) :]


def _receive() -> dict:
    line = b""
    while not line.endswith(b"\n"):
        if not (chunk := os.read(CHANNEL, 1 << 16)):
            os._exit(0)
        line += chunk
    return json.loads(line.decode())


def _raise_timeout(*_: object) -> None:
    raise _Timeout
