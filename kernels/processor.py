"""Which of the C++ kernels' builds this processor runs."""

import os

from endoshot import _native


def instruction_set() -> str:
    """The widest that this processor has, or the one that ENDOSHOT_INSTRUCTIONS names."""
    usable = _native.instruction_sets()
    name = os.environ.get("ENDOSHOT_INSTRUCTIONS", "").lower() or usable[0]
    if name not in usable:
        raise ValueError(f"ENDOSHOT_INSTRUCTIONS is {name!r}, but this processor has {', '.join(usable)}")
    return name


def has_bf16_instructions() -> bool:
    return instruction_set() == "avx512bf16"
