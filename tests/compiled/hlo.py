"""Reads an optimised HLO program from its text."""

import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-", "reduce-scatter", "collective-", "ragged-all-to-all", "send", "recv")
_VIEWS = ("bitcast", "get-tuple-element")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    line: str

    @property
    def sizes(self):
        """The number of elements in each array of the result, without a library's scratch bytes."""
        arrays = _ARRAY.findall(self.shape)
        return [_size(dims) for _, bits, dims in arrays if bits != "8"] or [0]

    @property
    def bytes(self):
        arrays = _ARRAY.findall(self.shape)
        return max(_size(dims) * int(bits or 8) // 8 for _, bits, dims in arrays)


def _size(dims):
    return math.prod(int(n) for n in dims.split(",") if n)


def instructions(text):
    found = ((_INSTRUCTION.match(line), line) for line in text.splitlines())
    return [
        Instruction(*match.groups()[:3], re.findall(r"%([\w.-]+)", match[4]), line)
        for match, line in found
        if match
    ]


def entry(text):
    """The instructions that each launch a kernel of their own, and so write their result."""
    return instructions(text[text.index("\nENTRY ") :])


def copies_of_parameters(text, sizes):
    """The kernels that read a parameter of one of these sizes, and write as much as they read."""
    return [f"{x.name} {x.shape}" for x, read in _readers(text, sizes) if max(x.sizes) >= read]


def exchanged_parameters(text, sizes):
    """The collectives that send a parameter of one of these sizes, or a copy of one."""
    return [x.name for x, _ in _readers(text, sizes) if x.opcode.startswith(COLLECTIVES)]


def _readers(text, sizes):
    """Yields each kernel that reads such a parameter or its copy, with the parameter's size."""
    held = {}
    for x in entry(text):
        read = [held[name] for name in x.operands if name in held]
        if x.opcode == "parameter" and x.sizes[0] in sizes:
            held[x.name] = x.sizes[0]
        elif read:
            if x.opcode in _VIEWS or (len(x.operands) == 1 and x.sizes == read):
                held[x.name] = read[0]
            if x.opcode not in _VIEWS:
                yield x, min(read)


def host_waits(text):
    """The loops of unknown length and the branches. At each, the GPU waits for the host."""
    return [
        x.name
        for x in instructions(text)
        if x.opcode == "conditional" or (x.opcode == "while" and "known_trip_count" not in x.line)
    ]


def exchanged_bytes(text):
    """The size of what each collective leaves on one device."""
    found = (x for x in instructions(text) if x.opcode.startswith(COLLECTIVES))
    return [x.bytes for x in found if not x.opcode.endswith("-done")]


def library_calls(text):
    return re.findall(r'custom_call_target="([^"]+)"', text)
