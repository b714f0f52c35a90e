"""What this machine's processor is good at."""

import os
from functools import cache

import torch


@cache
def cpu_name() -> str:
    """Empty where torch does not know it."""
    return torch.cpu.get_capabilities().get("cpu_name", "")


@cache
def is_amd() -> bool:
    return "AMD" in cpu_name()


@cache
def prefers_onednn() -> bool:
    """For products in fp32. On AMD's processors, MKL leaves AVX-512 unused."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd() and has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def has_fp16_kernel() -> bool:
    """Torch's matrix-vector product in fp16, which sums in fp32, is known to be fast on these."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def prefers_bf16() -> bool:
    """Whether it has instructions for products in bf16, which others only emulate. `XPOS_CPU_BF16=0` says no."""
    has_units = any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))
    return has_units and torch.backends.mkldnn.is_available() and os.environ.get("XPOS_CPU_BF16") != "0"
