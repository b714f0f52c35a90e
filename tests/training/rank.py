"""`xpos-hf`, as one process of a run on CPUs, with Trainer's real engines. Run it under torchrun.

KILL_AT_STEP kills the process in that step. With REAL_FSDP, Accelerate shards although there is no accelerator.
"""

import os
import signal
import sys

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers import Trainer

from xpos_hf import cli


def shard_on_a_cpu(stock=AcceleratorState.__init__):
    def __init__(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = __init__


def training_step(self, model, *args, stock=Trainer.training_step):
    weights = list(model.parameters())
    held = sum(getattr(weight, "to_local", weight.detach)().numel() for weight in weights)
    print(f"step {self.state.global_step + 1}: {type(model).__name__} holds {held}", file=sys.stderr, flush=True)
    if str(self.state.global_step + 1) == os.environ.get("KILL_AT_STEP"):
        os.kill(os.getpid(), signal.SIGKILL)
    return stock(self, model, *args)


if __name__ == "__main__":
    if os.environ.get("REAL_FSDP"):
        shard_on_a_cpu()
    if any("deepspeed" in argument for argument in sys.argv):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    Trainer.training_step = training_step
    cli.main()
