"""Registering Llama's default target modules for xPos models with PEFT, which looks them up by `model_type`."""


def register_peft_defaults(model_type: str) -> None:
    try:
        from peft.utils import constants
    except ImportError:
        return
    for name, table in vars(constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and "llama" in table:
            table.setdefault(model_type, table["llama"])
