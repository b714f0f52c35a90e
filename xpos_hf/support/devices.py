"""A device's name, for plans, cards and reports."""

import platform

import torch

from ..cpu.processor import cpu_name


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"{cpu_name() or platform.machine()} CPU ({threads} thread{'s' * (threads > 1)})"
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
