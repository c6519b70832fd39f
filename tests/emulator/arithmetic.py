"""Instructions that compute on one thread's registers."""

import operator

import numpy as np

from emulator.faults import Unsupported
from emulator.instruction_set import implements
from emulator.ptx import Register, bits_of
from emulator.registers import DTYPES, FLOATS, from_floats, to_floats

FLOAT_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,  # the product is exact
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}
NAN_PROPAGATING = {"min": np.minimum, "max": np.maximum}
INTEGER_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # rounds towards zero
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": np.bitwise_count,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}  # unsigned
INTEGER_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@implements(*FLOAT_OPERATIONS, *INTEGER_OPERATIONS, modifiers="rn approx full ftz NaN relu lo hi wide")
def calculate(block, instruction):
    target, *sources = instruction.operands
    opcode, modifiers, types = instruction.opcode, instruction.modifiers, instruction.types
    registers, type_name = block.registers, types[0]
    is_mixed = types == ("f32", "bf16") and opcode in ("add", "sub", "fma")  # only the last source is fp32
    known = FLOAT_OPERATIONS if type_name in FLOATS else INTEGER_OPERATIONS
    if not is_mixed and (len(types) != 1 or opcode not in known):
        raise Unsupported("unknown combination of operation and types")
    if type_name in FLOATS:
        values = [_read_floats(registers, source, types[-1], modifiers) for source in sources[:-1]]
        values.append(_read_floats(registers, sources[-1], type_name, modifiers))
        operation = (NAN_PROPAGATING if "NaN" in modifiers else FLOAT_OPERATIONS)[opcode]
        result = _finish_floats(operation(*values), type_name, modifiers)
    elif "wide" in modifiers or "hi" in modifiers:
        result = _long_product(registers, sources, type_name, high="hi" in modifiers)
    elif type_name.endswith("x2"):
        pairs = [registers.read_vector([source], "b32").view(DTYPES[type_name[:-2]]) for source in sources]
        result = _calculate_integers(opcode, pairs, modifiers).view(np.uint32)[:, 0]
    else:
        result = _calculate_integers(
            opcode, [registers.read(source, type_name) for source in sources], modifiers
        )
    registers.write(target, result)


def _calculate_integers(opcode, values, modifiers):
    result = INTEGER_OPERATIONS[opcode](*values)
    return np.maximum(result, 0) if "relu" in modifiers else result


def _read_floats(registers, operand, type_name, modifiers):
    values = to_floats(registers.read(operand, type_name), type_name)
    return _flush_subnormals(values, type_name) if "ftz" in modifiers else values


def _finish_floats(values, type_name, modifiers):
    if "relu" in modifiers:
        values = np.maximum(values, 0)
    if "ftz" in modifiers:
        values = _flush_subnormals(values, type_name)
    return from_floats(values, type_name)


def _flush_subnormals(values, type_name):
    least_normal = np.finfo(np.float16 if type_name.startswith("f16") else np.float32).tiny
    return np.where(np.abs(values) < least_normal, values * 0, values)


def _long_product(registers, sources, type_name, high):
    """`mul` or `mad` with a product of twice the width, or with the upper half of that."""
    bits = bits_of(type_name)
    doubled = f"{type_name[0]}{2 * bits}"
    exact = DTYPES.get(doubled, object)  # 128 bits take Python's integers
    a, b = (registers.read(source, type_name).astype(exact) for source in sources[:2])
    product = ((a * b) >> bits).astype(DTYPES[type_name]) if high else a * b
    if len(sources) == 3:
        return product + registers.read(sources[2], type_name if high else doubled)
    return product


@implements("mov")
def move(block, instruction):
    """Copy a register, split it into narrower ones, or join those. The first part is the lowest."""
    (target, source), [type_name], registers = instruction.operands, instruction.types, block.registers
    if isinstance(target, list):
        parts = registers.read_vector([source], type_name).view(f"uint{bits_of(type_name) // len(target)}")
        registers.write_vector(target, parts)
    elif isinstance(source, list):
        parts = registers.read_vector(source, f"b{bits_of(type_name) // len(source)}")
        registers.write(target, parts.view(DTYPES[type_name])[:, 0])
    elif isinstance(source, Register) and source.name in registers.awaited:
        # Loops carry accumulators through copies that the assembler removes. The copy is awaited in turn.
        group = registers.awaited[source.name]
        registers.write(target, registers.peek(source))
        registers.awaited[target.name] = group
    else:
        registers.write(target, registers.read(source, type_name))


@implements("cvt", modifiers="rn rni rzi rmi rpi ftz relu")
def convert(block, instruction):
    target, *sources = instruction.operands
    (to_type, from_type), modifiers, registers = instruction.types, instruction.modifiers, block.registers
    if len(sources) == 2:  # into a packed pair, of which the first is the upper half
        values = np.stack(
            [_read_floats(registers, source, from_type, modifiers) for source in sources[::-1]], 1
        )
        values = values.ravel()
    else:
        values = _read_floats(registers, sources[0], from_type, modifiers)
    for rounding in INTEGER_ROUNDINGS.keys() & modifiers:
        values = INTEGER_ROUNDINGS[rounding](values)
    if to_type in FLOATS:
        values = _finish_floats(values, to_type, modifiers)
    elif from_type in FLOATS:
        values = _saturate(values, DTYPES[to_type])
    else:
        values = values.astype(DTYPES[to_type])
    registers.write(target, values)


def _saturate(floats, dtype):
    """To the nearest integer that the type holds. NaN becomes zero."""
    floats, limits = np.nan_to_num(floats.astype(np.float64)), np.iinfo(dtype)
    return np.where(floats >= limits.max, limits.max, np.maximum(floats, limits.min).astype(dtype))


@implements("setp", modifiers="(eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan and or xor")
def set_predicate(block, instruction):
    """`p|q` gets the result and its negation or, for packed pairs, the results of the two halves."""
    targets, a, b, *other = instruction.operands
    (comparison, *combination), [type_name] = instruction.modifiers, instruction.types
    registers = block.registers
    a, b = (to_floats(registers.read(operand, type_name), type_name) for operand in (a, b))
    holds = _compare_floats(comparison, a, b) if type_name in FLOATS else COMPARISONS[comparison](a, b)
    results = (holds[0::2], holds[1::2]) if type_name.endswith("x2") else (holds, ~holds)
    if combination:
        combine = INTEGER_OPERATIONS[combination[0]]
        results = [combine(result, registers.read(other[0], "pred")) for result in results]
    for target, result in zip(targets if isinstance(targets, list) else [targets], results, strict=False):
        registers.write(target, result)


@implements("set", modifiers="(eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan")
def set_value(block, instruction):
    """Where the comparison holds, a float gets 1.0 and an integer gets all ones."""
    (target, a, b), [comparison] = instruction.operands, instruction.modifiers
    to_type, from_type = instruction.types
    a, b = (to_floats(block.registers.read(operand, from_type), from_type) for operand in (a, b))
    holds = _compare_floats(comparison, a, b) if from_type in FLOATS else COMPARISONS[comparison](a, b)
    if to_type in FLOATS:
        result = from_floats(holds.astype(np.float32), to_type)
    else:
        part = "int16" if from_type.endswith("x2") else f"int{bits_of(to_type)}"
        result = (-holds.astype(part)).view(DTYPES[to_type])
    block.registers.write(target, result)


def _compare_floats(comparison, a, b):
    unordered = np.isnan(a) | np.isnan(b)
    if comparison in ("nan", "num"):
        return unordered if comparison == "nan" else ~unordered
    return np.where(unordered, comparison.endswith("u"), COMPARISONS[comparison[:2]](a, b))


@implements("selp")
def select(block, instruction):
    (target, a, b, condition), [type_name] = instruction.operands, instruction.types
    read = block.registers.read
    block.registers.write(target, np.where(read(condition, "pred"), read(a, type_name), read(b, type_name)))


@implements("shl", "shr")
def shift(block, instruction):
    """As in PTX, numpy shifts everything out when the distance is the width or more."""
    (target, source, distance), [type_name] = instruction.operands, instruction.types
    values = block.registers.read(source, type_name)
    distance = np.minimum(block.registers.read(distance, "u32"), 64).astype(values.dtype)
    block.registers.write(target, values << distance if instruction.opcode == "shl" else values >> distance)


@implements("shf", modifiers="l r wrap clamp")
def funnel_shift(block, instruction):
    target, *sources = instruction.operands
    low, high, distance = (block.registers.read(source, "u32").astype(np.uint64) for source in sources)
    distance = distance % 32 if "wrap" in instruction.modifiers else np.minimum(distance, 32)
    both = (high << 32) | low
    block.registers.write(
        target, (both << distance) >> 32 if "l" in instruction.modifiers else both >> distance
    )


@implements("bfe")
def extract_bit_field(block, instruction):
    """Shift the field to the top and back down, which extends the sign of a signed type."""
    (target, source, *field), [type_name] = instruction.operands, instruction.types
    values = block.registers.read(source, type_name)
    start, length = ((block.registers.read(part, "u32") & 0xFF).astype(values.dtype) for part in field)
    spare = bits_of(type_name) - np.minimum(length, bits_of(type_name))
    block.registers.write(target, np.where(length > 0, ((values >> start) << spare) >> spare, 0))


@implements("bfi")
def insert_bit_field(block, instruction):
    (target, source, base, *field), [type_name] = instruction.operands, instruction.types
    source, base = (block.registers.read(operand, type_name) for operand in (source, base))
    start, length = ((block.registers.read(part, "u32") & 0xFF).astype(base.dtype) for part in field)
    mask = ((1 << length) - 1) << start
    block.registers.write(target, (base & ~mask) | ((source << start) & mask))


@implements("prmt")
def permute_bytes(block, instruction):
    """Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign instead."""
    target, low, high, selector = instruction.operands
    pool = block.registers.read_vector([low, high], "b32").view(np.uint8)
    nibbles = block.registers.read(selector, "b32")[:, None] >> np.array([0, 4, 8, 12])
    picked = np.take_along_axis(pool, nibbles & 7, 1)
    picked = np.where(nibbles & 8, (picked >> 7) * 0xFF, picked)
    block.registers.write(target, picked.view(np.uint32)[:, 0])


@implements("lop3")
def look_up_logic(block, instruction):
    """Bit `4a + 2b + c` of the table is the result for the bits a, b and c."""
    target, *sources, table = instruction.operands
    a, b, c = (block.registers.read(source, "b32") for source in sources)
    result = np.zeros_like(a)
    for row in range(8):
        if (table >> row) & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    block.registers.write(target, result)
