"""What a run's bits depend on, other than its configuration, its code and its data."""

import hashlib
import platform
import sys
from collections.abc import Mapping

import torch

from alf_like._capture import cpu
from alf_like.ops import _torch_private

# These have no part in what is computed.
_BYSTANDERS = {"absl", "filelock", "matplotlib", "packaging", "psutil", "tensorboard", "tqdm"}
_BYSTANDERS |= sys.stdlib_module_names


def describe_machine(device: torch.device, compiles: bool) -> dict[str, str]:
    """Each package that is loaded has an entry, as do the processor and the compiler."""
    facts = _torch_private.cpu_capabilities()
    features = sorted(name for name, value in facts.items() if value is True)
    digest = hashlib.sha256(repr((features, torch.backends.cpu.get_cpu_capability())).encode())
    found = {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "the processor": f"{facts.get('cpu_name', platform.machine())} ({digest.hexdigest()[:8]})",
        "the device": "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device),
        "the number of threads": str(torch.get_num_threads()),
    }
    if compiles and device.type == "cpu" and (compiler := cpu.identity()):
        found["the C++ compiler and its instruction sets"] = compiler
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in _BYSTANDERS:
            version = getattr(module, "__dict__", {}).get("__version__")
            if isinstance(version, str):
                found[name] = str(version)
    return found


def machine_changes(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"{name} was {saved[name]} and is now {now[name]}"
        for name in saved
        if now.get(name, saved[name]) != saved[name]
    ]
