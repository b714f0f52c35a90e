"""xPos language models for Transformers. Importing the package registers them with the auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .attention import XPosAttention
from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .modeling_xpos import XPosForCausalLM, XPosModel

__all__ = ["XPosAttention", "XPosCache", "XPosConfig", "XPosForCausalLM", "XPosModel"]

AutoConfig.register(XPosConfig.model_type, XPosConfig, exist_ok=True)
AutoModel.register(XPosConfig, XPosModel, exist_ok=True)
AutoModelForCausalLM.register(XPosConfig, XPosForCausalLM, exist_ok=True)
