"""Two pretend GPUs, `gpu:0` and `gpu:1`. Importing this registers them for the whole process.

Their tensors keep their values on the CPU. Like a real device, they refuse to be mixed with another's, and `TRAFFIC`
notes whatever would make the host wait, or would be copied to them from the host. `CALLS` notes every
operator that they run, with the dtypes of its results.
"""

from contextlib import contextmanager

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CPU = torch.ops.aten, torch.device("cpu")
TRAFFIC, CALLS = [], []

_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("gpu", _Backend())
torch.accelerator.empty_cache = lambda: None  # They have no allocator.
torch.__future__.set_swap_module_params_on_conversion(True)  # So that moving a model keeps its tied weights.


def _in_autocast(operator):
    def lowered(*args, **kwargs):
        dtype = torch.get_autocast_dtype("gpu")
        with torch.autocast("gpu", dtype, enabled=False):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype), (args, kwargs))
            return operator(*args, **kwargs)

    return lowered


_ALL, _ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_ALL.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("linear", "matmul", "bmm", "baddbmm", "scaled_dot_product_attention"):
    _ATEN.impl(_name, _in_autocast(getattr(aten, _name).default), "AutocastPrivateUse1")


class PretendTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _call(function, args, kwargs or {})

    def __repr__(self):
        return f"{self.on_host} on {self.device}"

    def __deepcopy__(self, memo):
        copy = PretendTensor(self.on_host.clone(), self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()


def _device_of(function, args, kwargs):
    """That of the result."""
    if function is aten.copy_.default:
        return args[0].device
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if function in _INDEXING:  # Indices may be on the host.
        tensors = [x for x in tensors if not (x.is_cpu and any(x is index for index in args[1]))]
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu}  # And so may a single number.
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got {devices}.")
    device = torch.device(kwargs.get("device") or next(iter(devices), CPU))
    return torch.device("gpu", device.index or 0) if device.type == "gpu" else device


def _note_traffic(function, args, device):
    if function in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        TRAFFIC.extend(["read"] * any(index.dtype == torch.bool for index in indices))
        TRAFFIC.extend(["upload"] * any(index.is_cpu for index in indices))
    elif _DEPENDS_ON_VALUES & set(function.tags):
        TRAFFIC.append("read")
    elif function in (aten._to_copy.default, aten.copy_.default):
        source = args[-1 if function is aten._to_copy.default else 1].device
        TRAFFIC.extend(["upload" if source == CPU else "read"] * (source.type != device.type))


def _call(function, args, kwargs):
    is_involved = any(isinstance(x, PretendTensor) for x in tree_leaves((args, kwargs)))
    if not is_involved and getattr(kwargs.get("device"), "type", None) != "gpu":
        return function(*args, **kwargs)
    device = _device_of(function, args, kwargs)
    _note_traffic(function, args, device)
    plain, options = tree_map_only(PretendTensor, lambda x: x.on_host, (args, kwargs))
    with torch._C._DisableAutocast():
        if function is aten.bmm.dtype:  # Only GPUs have it.
            result = plain[0].to(plain[2]) @ plain[1].to(plain[2])
        else:
            result = function(*plain, **options | ({"device": CPU} if "device" in options else {}))
    CALLS.append((function, {x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor) and device != CPU}))
    if function._schema.is_mutable and function._schema.returns and function._schema.returns[0].alias_info:
        return kwargs.get("out", args[0])
    return result if device == CPU else tree_map_only(torch.Tensor, lambda x: PretendTensor(x, device), result)


class _Creation(TorchDispatchMode):
    """A call such as `torch.zeros(device=...)` has no tensor whose class could take it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is aten.to:  # In inference mode, it has not been taken apart yet.
            with self:
                return function.decompose(*args, **(kwargs or {}))
        return _call(function, args, kwargs or {})


@contextmanager
def pretending():
    """In the calling thread."""
    torch._C._set_only_lift_cpu_tensors(True)  # So that `torch.tensor(..., device=...)` goes through the dispatcher.
    with _Creation(), torch.autograd.set_multithreading_enabled(False):
        yield


def calls_of(work):
    CALLS.clear()
    work()
    return list(CALLS)


def launches_of(work):
    """About one for each operator that is not a view."""
    return sum(not function.is_view for function, _ in calls_of(work))


def traffic_of(work):
    TRAFFIC.clear()
    work()
    return list(TRAFFIC)
