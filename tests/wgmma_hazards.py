"""Finds registers that sm_90 machine code touches while a `wgmma` in flight may still be using them.

A `wgmma` is HGMMA in machine code, and runs on while its warp goes ahead. One marked `gsb0` closes a group, and
`WARPGROUP.DEPBAR.LE gsb0, n` waits until only the latest n groups are left. Until then nothing may write the
registers of its left operand, and only another HGMMA may touch those of its result. ptxas before 13.3 breaks the
first rule around a loop's end, from PTX that is right, so only the machine code shows it.
"""

import re

LEFT_REGISTERS = 4
WRITE_NOTHING = ("ST", "LDGSTS", "RED", "BRA", "BAR", "WARPSYNC")


def find_hazards(code):
    """A line for each hazard on any path through `code`, which is a list of `Instruction`."""
    hazards, visited = set(), set()
    paths = [(0, (), frozenset())]  # the place, the closed groups in flight, and the open one
    while paths:
        state = place, groups, unclosed = paths.pop()
        if state in visited or place >= len(code):
            continue
        visited.add(state)
        instruction = code[place]
        if instruction.opcode.startswith("HGMMA"):
            unclosed |= {place}
            if "gsb0" in instruction.operands:
                # An older run of the same group adds no register, and would let a loop grow the state forever.
                groups, unclosed = (*(group for group in groups if group != unclosed), unclosed), frozenset()
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            left = int(instruction.operands[-1], 0)
            groups = groups[-left:] if left else ()
        else:
            for product in unclosed.union(*groups):
                if what := clash(instruction, code[product]):
                    hazards.add(f"{instruction.opcode} at {place} touches the {what} of HGMMA at {product}")
        paths += [(following, groups, unclosed) for following in successors(instruction, place)]
    return sorted(hazards)


def successors(instruction, place):
    conditional = instruction.guard is not None or len(instruction.operands) > 1
    if instruction.target is not None:
        return [instruction.target] + [place + 1] * conditional
    return [place + 1] * (instruction.opcode != "EXIT" or conditional)


def clash(instruction, product):
    columns = int(re.search(r"\.64x(\d+)x", product.opcode)[1])
    written = written_registers(instruction)
    named = {int(number) for number in re.findall(r"\bR(\d+)", " ".join(instruction.operands))}
    if written & registers(product.operands[1], LEFT_REGISTERS):
        return "left operand"
    if (written | named) & registers(product.operands[0], columns // 2):
        return "result"
    return None


def written_registers(instruction):
    if instruction.opcode.startswith(WRITE_NOTHING):
        return set()
    # A shuffle or a logic operation names a predicate that it writes before its register.
    first, *rest = instruction.operands
    after_predicate = instruction.opcode.startswith(("SHFL", "LOP3")) and first.startswith("P")
    if re.search(r"\.128|^LDSM.*\.4", instruction.opcode):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2", instruction.opcode) else 1
    return registers(rest[0] if after_predicate else first, count)


def registers(operand, count):
    """The `count` registers from `operand` on; none if it is something else, such as a shared-memory descriptor."""
    found = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()
