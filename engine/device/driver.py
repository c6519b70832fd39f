"""What NVIDIA's driver says of this machine, and why torch cannot use a GPU that is there."""

import os
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
QUERY_SECONDS = 30
PCI_DEVICES, LOADED_DRIVER = Path("/sys/bus/pci/devices"), Path("/proc/driver/nvidia")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


class Driver(NamedTuple):
    """The first card and the driver's version; or, without them, what nvidia-smi said instead."""

    card: str = ""
    version: str = ""
    complaint: str = ""


def find_driver() -> Driver:
    try:
        done = subprocess.run(QUERY, capture_output=True, text=True, timeout=QUERY_SECONDS, check=False)
    except OSError:
        return Driver()
    except subprocess.TimeoutExpired:
        return Driver(complaint=f"no answer in {QUERY_SECONDS} s")
    line = (done.stdout + done.stderr).strip().partition("\n")[0]
    card, _, version = line.rpartition(", ")
    return Driver(card, version) if card and not done.returncode else Driver(complaint=line)


def gpu_problem(index: int = 0) -> str | None:
    """Why the GPU is unusable. None if it works, if there is none, or if it was hidden on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # the cause is given below
        available = torch.cuda.is_available()
    if available:
        return _kernel_problem(index % torch.cuda.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and (visible.strip() in ("", "NoDevFiles", "none") or visible.startswith("-")):
        return None
    driver, cuda = find_driver(), torch.version.cuda
    if not driver.card:
        if not _has_card() or driver.complaint.startswith("No devices"):  # a scheduler has withheld them
            return None
        if not LOADED_DRIVER.exists():
            return "this machine has an NVIDIA GPU, but NVIDIA's driver is not loaded"
        return f"NVIDIA's driver does not work (nvidia-smi: {driver.complaint})" if driver.complaint else None
    if cuda is None:
        return f"this machine has an {driver.card}, but torch {torch.__version__} was built without CUDA"
    least, major = LEAST_DRIVER.get(cuda.partition(".")[0], 0), driver.version.partition(".")[0]
    if major.isdecimal() and int(major) < least:
        return (
            f"the {driver.card} has driver {driver.version}, and this torch (CUDA {cuda}) needs {least} or "
            "later. Update the driver, or install for an older CUDA as docs/gpu.md describes"
        )
    reason = "torch finds no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = _first_line(error)
    setting = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible}"
    return f"CUDA does not start on the {driver.card}{setting} ({reason})"


def _kernel_problem(index: int) -> str | None:
    """torch counts a card as available even if it has no code for it."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return f"CUDA does not start on GPU {index} ({_first_line(error)})"
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"the {torch.cuda.get_device_name(index)} is sm_{major}{minor}, and this torch has code only for "
            f"{', '.join(torch.cuda.get_arch_list())}. docs/gpu.md describes other builds"
        )
    return None


def _has_card() -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
