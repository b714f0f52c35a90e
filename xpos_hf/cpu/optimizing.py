"""Swapping a model's modules for faster ones."""

import logging
from typing import Any, TypeVar

import torch
from torch import nn

from ..model.attention_kernels import HALF_DTYPES
from .linear import CpuLinear
from .mixed import MixedEmbedding, MixedLinear, is_mixed, mix_precision
from .processor import prefers_bf16
from .step.compiled_forward import CompiledForward

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_FASTER: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: CpuLinear}
_MIXED: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: MixedLinear,
    CpuLinear: MixedLinear,
    nn.Embedding: MixedEmbedding,
}


def optimize(
    model: Model, *, mixed_precision: bool = False, bf16_prompts: bool = False, compile: bool = False
) -> Model:
    """Make a model's inference faster on a CPU.

    The model's linear layers are replaced, in place, by ones that choose the fastest of torch's matrix products for
    the processor. Its hooks, state dict and saved files stay as they are, and its results agree to rounding. Training,
    and inference on other devices, run as before. Quantize first, since quantizers look for `nn.Linear` itself.

    Args:
        model: Any module. The other arguments need an xPos model.
        mixed_precision: For a model in bf16 or fp16: keep its weight matrices in 16 bits, and compute everything else
            in fp32. A model in fp32 stays as it is.
        bf16_prompts: With `mixed_precision` and a model in bf16: compute a prompt's matrix products in bf16, if the
            processor has AMX or AVX-512 BF16. That is faster, and about as accurate as a stock model in bf16.
        compile: Compile the decoding step of an `XPosForCausalLM` to machine code, which makes decoding up to about
            twice as fast. It needs a C++ compiler. The first call for each shape of model takes a minute or two, and
            later ones find the result in `~/.cache/xpos-hf`.

    Returns:
        The same model.

    Example:
        >>> import torch
        >>> from xpos_hf import DEMO_MODEL, XPosForCausalLM
        >>> from xpos_hf.cpu import optimize
        >>> model = optimize(XPosForCausalLM.from_pretrained(DEMO_MODEL))
        >>> model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4).shape
        torch.Size([1, 7])
        >>> model = optimize(model, compile=True)  # doctest: +SKIP
    """
    narrow = mix_precision(model) if mixed_precision and _can_be_mixed(model) else []
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        kinds = _MIXED if module in narrow else _FASTER
        # A `forward` on the instance, such as Accelerate's for offloading, is bound to the old module.
        if name and (kind := kinds.get(type(module))) and "forward" not in vars(module):
            faster = kind.__new__(kind)
            faster.__dict__ = vars(module)  # Shared, so that references to the old module stay good.
            model.set_submodule(name, faster)
    if bf16_prompts and is_mixed(model) and model.dtype is torch.bfloat16 and prefers_bf16():
        for module in model.modules():
            if isinstance(module, MixedLinear):
                module.takes_bf16_prompts = True
    _keep_freed_memory()
    if compile:
        compile_steps(model, in_a_command=False)
    return model


def compile_steps(model: Any, in_a_command: bool) -> None:
    if getattr(getattr(model, "config", None), "model_type", None) != "xpos" or not hasattr(model, "lm_head"):
        raise ValueError("compile needs an XPosForCausalLM. `xpos-hf convert` makes one from a Llama.")
    if not isinstance(vars(model).get("forward"), CompiledForward | None):
        logger.info("Decoding is not compiled for this model, since its forward has been replaced.")
        return
    model.forward = CompiledForward(model, in_a_command)
    model.forward.prepare()


def _keep_freed_memory() -> None:
    """Otherwise each layer gets its activations' pages anew, which takes a sixth of a prompt's time.

    glibc keeps twice as much as the largest block, under 32 MiB, that it has freed: see M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _can_be_mixed(model: Any) -> bool:
    if getattr(getattr(model, "config", None), "model_type", None) != "xpos":
        raise ValueError("mixed_precision needs an xPos model. `xpos-hf convert` makes one from a Llama.")
    if is_mixed(model) or model.dtype not in HALF_DTYPES:
        return False
    is_plain = all(type(x) is nn.Parameter and x.is_cpu and x.dtype is model.dtype for x in model.parameters())
    if not is_plain or getattr(model, "peft_config", None):
        raise ValueError("mixed_precision needs all weights on the CPU, unquantized, and with any adapter merged.")
    return True
