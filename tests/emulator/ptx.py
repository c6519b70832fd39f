"""From the text of a PTX module with one kernel to a list of instructions."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from emulator.faults import Unsupported

SHARED_SYMBOL = "global_smem"  # Triton's name for a block's shared memory
SHARED_START = 1024  # its address: the driver keeps the first KiB for itself
SPECIAL_REGISTERS = re.compile(r"%(n?tid|n?ctaid)\.[xyz]|%laneid")
TYPE = re.compile(r"pred|[bus](8|16|32|64)|f(32|32x2|64)|(bf|f|s|u)16(x2)?")


class Register(NamedTuple):
    """A kernel's parameters count as registers too. A predicate has one bit."""

    name: str
    bits: int
    negated: bool = False


class Address(NamedTuple):
    base: Register | int
    offset: int


@dataclass(frozen=True, slots=True)
class Instruction:
    """`@guard opcode.modifiers.types operands;`

    An operand is a Register, an Address, a label, the bits of a number, or a list for `{a, b}` and for `a|b`.
    """

    guard: Register | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple
    text: str
    source: str  # the line of Python that it came from


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: list[Register]
    instructions: list[Instruction]
    labels: dict[str, int]  # positions in `instructions`


def bits_of(type_name):
    if type_name == "pred":
        return 1
    if type_name.endswith("x2"):
        return 2 * bits_of(type_name[:-2])
    return int(type_name.lstrip("bfsu"))


def parse(ptx):
    entry = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)[^{]*\{(.*)", ptx, re.DOTALL)
    name, header, rest = entry.groups()
    parameters = [
        Register(parameter, bits_of(type_name))
        for type_name, parameter in re.findall(r"\.param\s+\.(\w+)[^,]*?(\w+)\s*(?:,|$)", header)
    ]
    widths = {parameter.name: parameter.bits for parameter in parameters}
    instructions, labels = [], {}
    for statement, source in _statements(rest):
        if statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif declared := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", statement):
            widths |= dict.fromkeys(_declared_names(declared[2]), bits_of(declared[1]))
        elif statement and not statement.startswith(".pragma"):
            instructions.append(_instruction(statement, source, widths))
    return Kernel(name, parameters, instructions, labels)


def _statements(body):
    """Each label, declaration and instruction up to the debugging sections, with its place in the source."""
    source, unfinished = "", ""
    for line in body.splitlines():
        code, _, comment = (part.strip() for part in line.partition("//"))
        if code.startswith((".file", ".section")):
            return
        if re.match(r"\.loc\s", code):
            source = comment
        elif re.fullmatch(r"[$\w]+:", code):
            yield code, source
        else:
            *finished, unfinished = f"{unfinished} {code}".split(";")
            for statement in finished:
                # Leading braces open and close scopes. A later declaration simply replaces an earlier one.
                yield " ".join(statement.lstrip("{} \t").split()), source


def _declared_names(text):
    """`%r<3>` declares %r0, %r1 and %r2."""
    for item in text.replace(" ", "").split(","):
        prefix, _, count = item.rstrip(">").partition("<")
        yield from [f"{prefix}{number}" for number in range(int(count))] if count else [item]


def _instruction(text, source, widths):
    parts = re.fullmatch(r"(?:@(\S+) )?([a-z][\w.:]*) ?(.*)", text)
    if not parts:
        raise Unsupported(f"cannot read `{text}`")
    guard, mnemonic, rest = parts.groups()
    opcode, *suffixes = mnemonic.split(".")
    operands = re.findall(r"\{.*?\}|[^,]+", rest.replace(" ", ""))
    return Instruction(
        guard=guard and _operand(guard, widths),
        opcode=opcode,
        modifiers=tuple(suffix.removesuffix("::cta") for suffix in suffixes if not TYPE.fullmatch(suffix)),
        types=tuple(suffix for suffix in suffixes if TYPE.fullmatch(suffix)),
        operands=tuple(operands if opcode == "bra" else (_operand(item, widths) for item in operands)),
        text=text,
        source=source,
    )


def _operand(text, widths):
    if text in widths:
        return Register(text, widths[text])
    if text.startswith("{") or "|" in text:
        return [_operand(item, widths) for item in re.split("[,|]", text.strip("{}"))]
    if text.startswith("["):
        base, _, offset = text.strip("[]").partition("+")
        return Address(_operand(base, widths), int(offset or "0", 0))
    if text.startswith("!"):
        return _operand(text[1:], widths)._replace(negated=True)
    if SPECIAL_REGISTERS.fullmatch(text) or text == "_":
        return Register(text, 32)
    if text.partition("+")[0] == SHARED_SYMBOL:
        return SHARED_START + int(text.partition("+")[2] or "0", 0)
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    raise Unsupported(f"unknown operand `{text}`")
