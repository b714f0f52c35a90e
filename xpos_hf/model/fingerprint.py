"""A fingerprint of a decoder's weights, so that a cache is only used with the weights that filled it."""

import json
from array import array
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .compat import PreTrainedModel
from .syncing import is_free_to_read

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Each decoder's last fingerprint, with the cheap signs that show whether its weights have changed since.
_known: WeakKeyDictionary[nn.Module, tuple[list[object], "Fingerprint"]] = WeakKeyDictionary()


class Fingerprint(NamedTuple):
    settings: str
    dtypes: str
    checksums: Tensor  # One checksum of the bits of each weight.
    sample: Tensor  # A few numbers of each weight, which are much the same in any dtype.

    def matches(self, other: "Fingerprint") -> bool:
        if self is other:
            return True
        if self.settings != other.settings:
            return False
        if self.dtypes == other.dtypes:
            return torch.equal(self.checksums.cpu(), other.checksums.cpu())
        return are_alike(self.sample, other.sample)


def fingerprint_of(decoder: PreTrainedModel, afresh: bool) -> Fingerprint:
    """Return the fingerprint of the decoder's weights.

    Unless `afresh` is set, the last fingerprint is reused until a cheap check (`_signs_of`) shows that a weight has
    changed. That check can miss a write through `.data`.
    """
    scales: list[float] = []
    weights = _weights_in_use(decoder, scales)
    settings = json.dumps([decoder.config.hidden_act, decoder.config.rms_norm_eps, scales], default=str)
    signs = [settings, *_signs_of(weights)]
    if afresh or (known := _known.get(decoder)) is None or known[0] != signs:
        device = weights[0].device if weights else "cpu"
        dtypes = str([x.dtype for x in weights])
        checksums = [_checksum(x).to(device) for x in weights] or [torch.tensor(0)]
        samples = [x.data.flatten()[:: -(-x.numel() // 31)].to(device).float() for x in filter(_is_plain, weights)]
        samples = samples or [torch.zeros(0)]
        known = _known[decoder] = signs, Fingerprint(settings, dtypes, torch.stack(checksums), torch.cat(samples))
    return known[1]


def first_sample_of(decoder: PreTrainedModel) -> Tensor | None:
    """Return what the oldest cache files hold in place of a fingerprint.

    That is the first numbers of the embedding and of each weight in the last layer.
    """
    plain = [x.detach() for x in (*decoder.embed_tokens.parameters(), *decoder.layers[-1].parameters()) if _is_plain(x)]
    return torch.cat([x.flatten()[:32].to(plain[0].device).float() for x in plain]) if plain else None


def are_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two samples are of the same weights, which may have been rounded to 16 bits."""
    return ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), rtol=2**-7, atol=1e-6)


def _weights_in_use(decoder: PreTrainedModel, scales: list[float]) -> list[Tensor]:
    """List the weights that affect the decoder's output, and add the scales of active PEFT adapters to `scales`.

    PEFT's layers hold each adapter under its name, and adapters that are switched off are left out. This runs at every
    call of `forward`, so it is a single loop that avoids torch's public iterators, which are slow.
    """
    weights = []
    waiting: list[tuple[Any, list[str] | None]] = [(decoder, None)]
    while waiting:
        module, adapters = waiting.pop()
        parameters = module._parameters  # noqa: SLF001
        children = module._modules  # noqa: SLF001
        if children and isinstance(getattr(type(module), "disable_adapters", None), property):
            adapters = [] if module.disable_adapters else module.active_adapters
            scales += [scale for name, scale in vars(module).get("scaling", {}).items() if name in adapters]
        if adapters is not None and isinstance(module, nn.ModuleDict | nn.ParameterDict):
            parameters = {name: weight for name, weight in parameters.items() if name in adapters}
            children = {name: child for name, child in children.items() if name in adapters}
            adapters = None
        for weight in parameters.values():
            if weight is not None and (_is_plain(weight) or _is_quantized(weight)) and weight.numel():
                weights.append(weight)
        if children:
            waiting += [(child, adapters) for child in reversed(children.values()) if child is not None]
    return weights


def _is_plain(weight: Tensor) -> bool:
    """Whether a weight is an ordinary floating-point parameter: not quantized, sharded or offloaded."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta


def _is_quantized(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and weight.dtype in (torch.uint8, torch.int8) and not weight.is_meta


def _signs_of(weights: list[Tensor]) -> list[object]:
    """Each weight's address, version counter and, unless reading it would stall a GPU, first number."""
    versions = [None if weight.is_inference() else weight._version for weight in weights]  # noqa: SLF001
    with torch.inference_mode():
        firsts = [weight.as_strided((), ()).item() for weight in weights if is_free_to_read(weight)]
    return [[weight.data_ptr() for weight in weights], versions, array("d", firsts).tobytes()]  # NaN equals no float.


def _checksum(weight: Tensor) -> Tensor:
    """A checksum in integer arithmetic, so that every device gets the same."""
    if _is_quantized(weight):
        # bitsandbytes may reorder its half bytes at the first call, so their places cannot count.
        return ((weight.data & 15) + (weight.data >> 4)).sum(dtype=torch.int32).long()
    bits = torch.atleast_2d(weight.data).view(_INTEGERS[weight.element_size()])
    # Row sums miss a reordering of columns and a change of all signs. The first row and column catch those.
    parts = torch.cat([part.flatten() for part in (bits.sum(-1, dtype=bits.dtype), bits[..., 0], bits[0])]).long()
    return (parts * torch.arange(1, len(parts) + 1, device=parts.device)).sum()
