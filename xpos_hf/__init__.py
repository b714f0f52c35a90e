"""Language models with xPos position embeddings and blockwise causal attention, for Hugging Face Transformers.

Importing this package registers the models with Transformers' auto classes, such as `AutoModelForCausalLM`, and
registers their default target modules with PEFT.
"""

from pathlib import Path

import transformers

from . import cpu as cpu
from .functional import apply_xpos, blockwise_attention, xpos_scale
from .model.cache import XPosCache
from .model.configuration_xpos import XPosConfig
from .model.modeling_xpos import (
    AUTO_CLASSES,
    XPosAttention,
    XPosDecoderLayer,
    XPosForCausalLM,
    XPosForQuestionAnswering,
    XPosForSequenceClassification,
    XPosForTokenClassification,
    XPosModel,
)
from .model.pretrained import XPosPreTrainedModel
from .support.changed_code import load_with_changed_code
from .support.peft_defaults import register_peft_defaults

__all__ = [
    "DEMO_MODEL",
    "XPosAttention",
    "XPosCache",
    "XPosConfig",
    "XPosDecoderLayer",
    "XPosForCausalLM",
    "XPosForQuestionAnswering",
    "XPosForSequenceClassification",
    "XPosForTokenClassification",
    "XPosModel",
    "apply_xpos",
    "blockwise_attention",
    "xpos_scale",
]

# The path of a small trained checkpoint that ships with the package. Pass it to `from_pretrained` to try xPos without
# training or downloading a model. model_cards/demo.md describes it.
DEMO_MODEL = str(Path(__file__).with_name("demo_model"))

transformers.AutoConfig.register(XPosConfig.model_type, XPosConfig, exist_ok=True)
for _auto_class, _model in AUTO_CLASSES.items():
    getattr(transformers, _auto_class).register(XPosConfig, _model, exist_ok=True)
XPosPreTrainedModel.load_with_changed_code = load_with_changed_code
register_peft_defaults(XPosConfig.model_type)
