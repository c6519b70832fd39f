"""The table of what the emulator can execute. `arithmetic`, `transfers` and `tensor_cores` fill it."""

import re

from emulator.faults import Unsupported

_IMPLEMENTATIONS = {}


def implements(*opcodes, modifiers=""):
    """Register `function(block, instruction)`. `modifiers` lists, as patterns, all those that it accounts for."""

    def register(function):
        for opcode in opcodes:
            _IMPLEMENTATIONS[opcode] = function, re.compile("|".join(modifiers.split()))
        return function

    return register


def implementation(instruction):
    if instruction.opcode not in _IMPLEMENTATIONS:
        raise Unsupported(f"unknown instruction `{instruction.text}`")
    function, known = _IMPLEMENTATIONS[instruction.opcode]
    for modifier in instruction.modifiers:
        if not known.fullmatch(modifier):
            raise Unsupported(f"unknown modifier .{modifier} in `{instruction.text}`")
    return function
