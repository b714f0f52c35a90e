"""The longest sequence that the model was trained on, which limits the default block size.

A model that only saw sequences of 128 tokens has learnt no distance beyond 127, so its blocks may be at most 64 wide.
That length is learnt state, like BatchNorm's statistics, and so it is a buffer that travels with the weights.
"""

import torch
from torch import Tensor, nn

from .compat import is_exporting
from .configuration_xpos import XPosConfig
from .planning import Plan
from .syncing import is_free_to_read


class TrainedLength(nn.Module):
    """Holds the trained length in the buffer `tokens`, and copies it to `config.trained_length`.

    If `attention_block_size` is set explicitly, the trained length is not needed, and `tokens` is `None`.
    """

    tokens: Tensor | None

    def __init__(self, config: XPosConfig) -> None:
        super().__init__()
        self.config = config
        # For weights that arrive without the buffer, such as Llama's: they were trained at the length in the config.
        self.assumed = config.training_length if config.trained_length is None else config.trained_length
        is_needed = config.stated("attention_block_size") is None
        self.register_buffer("tokens", torch.zeros((), dtype=torch.long) if is_needed else None)
        config.trained_length = 0 if is_needed else None
        self._last_read: tuple[Tensor | None, int | None] = None, None

    def record(self, plan: Plan, output: Tensor) -> None:
        """Record the length of a training pass's longest document, without padding, when its gradient is computed."""
        if self.tokens is None or not output.requires_grad or output.is_meta or is_exporting():
            return
        length = (plan.chunk.tokens.position.max() + 1).clamp(max=plan.after.length)
        if torch.compiler.is_compiling():  # A compiled graph takes no hook.
            self.grow(length)
        elif plan.after.length > (self.config.trained_length or 0):  # Writing would make the next pass wait to read.
            output.register_hook(lambda _: self.grow(length))

    def grow(self, length: Tensor | int) -> None:
        if self.tokens is not None and not self.tokens.is_meta:
            self.tokens.clamp_(min=length.to(self.tokens.device) if isinstance(length, Tensor) else length)
            self.tokens.clamp_(min=shortest_length(self.config))
            if not torch.compiler.is_compiling() and is_free_to_read(self.tokens):
                self.update_config()

    def update_config(self, only_if_changed: bool = False) -> None:
        """Copy the buffer to the config.

        Reading the buffer waits for an accelerator, so a forward call passes `only_if_changed`, and reads it only after
        something has written to it.
        """
        tokens = self.tokens
        if tokens is None or torch.compiler.is_compiling():
            return
        version = None if tokens.is_inference() else tokens._version  # noqa: SLF001
        is_unchanged = self._last_read[0] is tokens and self._last_read[1] == version
        if not (only_if_changed and is_unchanged) or is_free_to_read(tokens):
            length = self.assumed if tokens.is_meta else int(tokens)
            if not is_unchanged or length != self.config.trained_length:  # Assigning is slow, for a decoding step.
                self.config.trained_length = length
                self._last_read = tokens, version

    def train(self, mode: bool = True) -> "TrainedLength":
        self.update_config(only_if_changed=mode)
        return super().train(mode)

    def complete(self, state_dict: dict[str, Tensor], key: str, has_weights: bool) -> None:
        """Give a state dict the `key` of the buffer if this model has one, and take it out otherwise."""
        given = state_dict.pop(key, None)
        if self.tokens is None:
            return
        if given is not None:
            length = round(float(given))  # Averaging checkpoints makes it a float.
        else:
            length = 0 if self.tokens.is_meta else int(self.tokens)
            length = length or has_weights * (self.assumed or self.config.training_length)
        self.config.trained_length = length = length and max(length, shortest_length(self.config))
        state_dict[key] = torch.tensor(length, device="cpu" if given is None else given.device)


def shortest_length(config: XPosConfig) -> int:
    """No length below this is recorded: a block must have room for the sinks, and for the passages that are reread."""
    return 2 * max(1, config.num_sink_tokens, config.stated("reread_tokens") or 0)
