"""A new model's blocks, fitted to the rows that it is trained on.

Blocks that are wider than half a row would show the model offsets that it never learnt. So it notes its longest row,
and takes that for its `training_length` whenever it is not being trained. Training keeps the configured length, which
a later row may yet fill.
"""

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig
from .planning import Plan

# Trainer resumes with a checkpoint's tensors, and not with its config. So its checkpoints have this one more.
STATE_KEY = "trained_span"


class TrainedSpan:
    """No module, so that a model has only Llama's weights and no buffers. Each process notes its own rows."""

    def __init__(self, is_open: bool = True) -> None:
        self._is_open = is_open
        self._longest = torch.zeros((), dtype=torch.long, device="cpu")

    def close(self, config: XPosConfig) -> None:
        """For a model whose blocks are settled, such as a loaded one. Tuning it on short rows leaves them alone."""
        self._is_open = False
        config.settle("xpos_scale_base")

    def note(self, config: XPosConfig, plan: Plan, output: Tensor) -> None:
        """A row counts once its gradient comes. Only its longest document does, without padding."""
        if not self._is_open or not output.requires_grad or output.is_meta:
            return
        if torch.compiler.is_compiling():  # A graph takes no hook, so there the shape counts.
            self._longest.clamp_(min=plan.tokens.seq_len)
            return
        length = (plan.tokens.position.max() + 1).clamp(max=plan.after.length)

        def on_gradient(_: Tensor) -> None:
            longest = int(self._longest) if self._longest.is_cpu else self._longest  # A number needs no upload.
            self._longest = length.clamp(min=longest)
            config.settle("xpos_scale_base")

        output.register_hook(on_gradient)

    def apply(self, config: XPosConfig, for_training: bool = False) -> None:
        """Give the config the length that training needs, or else the one that training has reached."""
        if not self._is_open or torch.compiler.is_compiling() or not (for_training or self._longest):
            return
        # The config remembers, since several models may be built from one.
        if config.fitted_length and config.fitted_length[1] == config.training_length:
            config.training_length = config.fitted_length[0]
        configured = config.training_length
        config.fitted_length = None
        if not for_training:
            self._longest = self._longest.cpu()  # So that later calls do not wait for the device.
            if fit_to_rows(config, int(self._longest)):
                config.fitted_length = [configured, config.training_length]

    def state_dict(self) -> dict[str, Tensor]:
        return {STATE_KEY: self._longest.clone()} if self._is_open and self._longest else {}

    def resume(self, config: XPosConfig, longest: Tensor) -> None:
        """The model may have been built afresh, or loaded from the checkpoint."""
        self._is_open = True
        self._longest = self._longest.clamp(min=int(longest))
        self.apply(config)


def fit_to_rows(config: XPosConfig, row_length: int) -> bool:
    """Lower the training length to the rows', unless the user chose the blocks. Returns whether it was lowered."""
    config.settle("xpos_scale_base")
    pinned = config.num_sink_tokens, 0 if config.is_derived("reread_tokens") else config.reread_tokens
    length = max(row_length, 2 * max(1, *pinned))  # They must fit in a block.
    if length >= config.training_length or not config.is_derived("attention_block_size"):
        return False
    config.training_length = length
    return True
