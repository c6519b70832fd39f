"""Which of the C++ kernels' builds this processor runs."""

import os
import re
from pathlib import Path

from endoshot import _native

CPUINFO = Path("/proc/cpuinfo")


def instruction_set() -> str:
    """The widest that this processor has, or the one that ENDOSHOT_INSTRUCTIONS names."""
    usable = _native.instruction_sets()
    name = os.environ.get("ENDOSHOT_INSTRUCTIONS", "").lower() or usable[0]
    if name not in usable:
        raise ValueError(f"ENDOSHOT_INSTRUCTIONS is {name!r}, but this processor has {', '.join(usable)}")
    return name


def has_bf16_instructions() -> bool:
    return instruction_set() in ("amx", "avx512bf16")


def has_amx() -> bool:
    return instruction_set() == "amx"


def processor_name() -> str:
    """What Linux says of the first core, or nothing."""
    found = re.search(r"^model name\s*:(.*)", CPUINFO.read_text() if CPUINFO.exists() else "", re.MULTILINE)
    return found[1].strip() if found else ""
