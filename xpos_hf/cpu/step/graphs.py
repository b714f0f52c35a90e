"""The graphs that are compiled: the model's own decoder layer, and its head. Their weights are inputs, so that one
graph serves all layers of its shape.

Inductor, PyTorch's compiler, would hand a matrix product to a library, which first needs the weights in fp32. So each
product is written as a multiplication and a sum. Inductor turns those into one loop that widens the weights as it reads
them, and it merges sums over the same weights into the same loop.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model.configuration_xpos import XPosConfig
from ...model.modeling_xpos import XPosDecoderLayer, XPosRMSNorm
from ...model.positions import ALL_TOKENS

# The cached values are summed in runs of this many slots, which the cores share out among them.
SLOTS_IN_A_RUN = 64

# Number of features that fill a vector register. Summing several such parts in one loop keeps the processor busy.
_FEATURES_IN_A_PART = 16

# All that a layer reads of the config.
LAYER_FIELDS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("rms_norm_eps", "attention_bias", "mlp_bias", "qk_norm"),
)


class Shape(NamedTuple):
    """All that a graph depends on, apart from its number of tokens."""

    is_head: bool
    settings: tuple[tuple[str, Any], ...]  # Fields of the config.
    dtypes: tuple[str, ...]  # Those of the weights, in the order of `parameters()`.

    @property
    def is_global(self) -> bool:
        return "global_head_dim" in dict(self.settings)

    def module(self) -> nn.Module:
        """Without weights."""
        config = XPosConfig(**dict(self.settings), num_hidden_layers=1, global_layers=[0] if self.is_global else None)
        with torch.device("meta"):
            if not self.is_head:
                return XPosDecoderLayer(config, 0).eval()
            norm = XPosRMSNorm(config.hidden_size, config.rms_norm_eps)
            return nn.Sequential(norm, nn.Linear(config.hidden_size, config.vocab_size, bias=False))


class StepInputs(NamedTuple):
    """What stands in for a `Layout`. The tokens of all rows of the batch are laid end to end.

    A token has a column for each slot of its row's cache, then at least one that is hidden, up to a whole number of
    runs, and then one for each new token of its row.
    """

    query_factors: Tensor  # [2, versions, 1, tokens, head_dim]: real and imaginary parts. They include 1/√d.
    key_factors: Tensor  # [2, 1, 1, tokens, head_dim]
    row: Tensor  # [tokens]: each token's row of the batch.
    first: Tensor  # [tokens]: the first new token of that row.
    slots: Tensor  # [1]: how many slots are in use.
    visible: Tensor  # [tokens, columns]
    # [tokens, columns]. In a blockwise layer, the version of the query that scores each key: see `SingleQuery`. In a
    # global layer, the column whose key finds each value, or -1 for a key of zeros.
    choice: Tensor


def cached_columns(slots: int) -> int:
    """The number of columns that `StepInputs` has before those of the new tokens."""
    return (slots // SLOTS_IN_A_RUN + 1) * SLOTS_IN_A_RUN


class _Step:
    """Plays both the layout and the cache for one layer. It writes nothing, and only notes the new keys and values."""

    used = ALL_TOKENS

    def __init__(self, inputs: StepInputs, keys: Tensor, values: Tensor, is_global: bool) -> None:
        self.query_factors = inputs.query_factors.unbind()
        self.key_factors = inputs.key_factors.unbind()
        self.inputs = inputs
        self.cached = keys, values
        self.is_global = is_global

    def update(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.new = key, value
        return self.new

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> tuple[Tensor, None]:
        """`key` and `value` are those of the new tokens."""
        inputs = self.inputs
        keys, values = self.cached
        _, heads, tokens, _ = key.shape
        query = query.unflatten(1, (heads, -1))
        members = range(query.shape[2])  # The query heads that share a key head.
        cached = inputs.visible.shape[1] - tokens

        # Indices into tensors of [key heads, tokens, runs, slots in a run].
        head = torch.arange(heads).view(-1, 1, 1, 1)
        token = torch.arange(tokens).view(-1, 1, 1)
        row = inputs.row.view(-1, 1, 1)

        def column(highest: Tensor) -> Tensor:
            """Made anew for each use, since Inductor would store a tensor that is used twice."""
            return torch.arange(cached).view(-1, SLOTS_IN_A_RUN).minimum(highest)

        def of_own_row(new: Tensor) -> Tensor:
            """A later token is hidden, but a NaN in it would still spread. So the token itself stands in its place."""
            return new[0][:, (inputs.first[:, None] + torch.arange(tokens)).minimum(token[:, 0])][:, :, None]

        def score(member: int, choice: Tensor, keys: Tensor) -> Tensor:
            version = 0 if self.is_global else choice
            return (query[version, head, member, token] * keys).sum(-1).flatten(2)

        of_cached = inputs.choice[:, :cached].view(tokens, -1, SLOTS_IN_A_RUN)
        old = torch.stack([score(x, of_cached, keys[row, head, column(inputs.slots - 1)]) for x in members], dim=1)
        new = torch.stack([score(x, inputs.choice[:, None, cached:], of_own_row(key)) for x in members], dim=1)
        # [query heads, tokens, columns]. With four dimensions, torch may lay them out as it does images' channels.
        scores = torch.cat([old.flatten(0, 1), new.flatten(0, 1)], dim=-1)
        if self.is_global:
            scores = scores[:, token[:, 0], inputs.choice].masked_fill(inputs.choice < 0, 0)
        # With -inf, a token that only fills the graph up, and sees nothing, would get NaN.
        weights = scores.masked_fill(~inputs.visible, torch.finfo(scores.dtype).min).softmax(dim=-1)
        weights = weights.unflatten(0, (heads, -1))

        def sum_by_run(member: int) -> Tensor:
            parts = [
                (weights[:, member][..., column(inputs.slots), None] * part[row, head, column(inputs.slots - 1)]).sum(
                    -2
                )
                for part in values.split(_FEATURES_IN_A_PART, dim=-1)
            ]
            return torch.cat(parts, dim=-1)

        output = torch.stack([sum_by_run(x) for x in members], dim=1).sum(-2)
        output = output + (weights[..., cached:, None] * of_own_row(value).transpose(1, 2)).sum(-2)
        return output.flatten(0, 1).transpose(0, 1)[None], None


class _SummingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = torch.stack([(token * self.weight.float()).sum(-1) for token in input[0]])[None]
        return output if self.bias is None else output + self.bias


class Graph(nn.Module):
    """Takes the hidden states, `[1, tokens, hidden]`, and the weights. For the head, it returns the logits.

    A layer also takes the `StepInputs`, and its cache's keys and values, which may have more slots than are in use. It
    returns the hidden states, and the new keys and values.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        module = shape.module()
        for linear in module.modules():
            if type(linear) is nn.Linear:
                linear.__class__ = _SummingLinear
        self.names = [name for name, _ in module.named_parameters()]
        self.is_global = shape.is_global
        self.hidden = [module]  # In a list, so that its empty weights are not exported.

    def forward(self, hidden_states: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        weights = dict(zip(self.names, inputs, strict=False))
        if len(inputs) == len(weights):
            return (torch.func.functional_call(self.hidden[0], weights, (hidden_states,)),)
        *fields, keys, values = inputs[len(weights) :]
        step = _Step(StepInputs(*fields), keys, values, self.is_global)
        hidden_states = torch.func.functional_call(self.hidden[0], weights, (hidden_states, step, step))
        return hidden_states.contiguous(), *step.new
