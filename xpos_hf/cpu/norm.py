"""An RMSNorm in fewer steps. Torch has no fused one for a CPU, and builds it from a dozen operators."""

import torch
from torch import Tensor

from ..model.modeling_xpos import XPosRMSNorm
from .linear import is_plain_inference


class CpuRMSNorm(XPosRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        if not is_plain_inference(hidden_states):
            return super().forward(hidden_states)
        length = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True)
        variance = torch.addcmul(torch.full_like(length, self.eps), length, length, value=1 / hidden_states.shape[-1])
        return hidden_states * variance.rsqrt() * self.weight
