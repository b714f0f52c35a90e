"""A plugin for the tests, with which vLLM's wheel for CUDA starts on a CPU. Triton's interpreter runs its kernels."""


def register():
    import torch
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    # That wheel lacks the library for CPUs, which would bind memory to NUMA nodes and bring an attention back end.
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path())
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # The kernel that writes keys chooses its tiles by it.
