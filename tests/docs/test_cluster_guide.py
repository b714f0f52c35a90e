"""The guide's job script runs, with real launchers and stand-ins for SLURM's commands."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import QUICK, as_options, quick, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from xpos_hf.training import prepare
from xpos_hf.training.checkpoints.keeping import last_whole_checkpoint, step_of

GUIDE = Path(__file__).parents[2] / "docs/guides/cluster.md"

SLURM = {
    "srun": 'shift; for node in 0 1; do SLURM_NODEID=$node "$@" & echo $! >> tasks; done; wait -n && wait -n',
    "scancel": "kill -TERM $(cat tasks)",
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else touch requeued; fi',
}


@pytest.mark.slow
def test_the_job_saves_before_its_time_is_up_and_the_next_try_finishes(corpus, tmp_path):
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1]
    write(tmp_path, {"train.sbatch": script} | {f"bin/{name}": f"#!/bin/bash\n{x}\n" for name, x in SLURM.items()})
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    prepare(quick(), corpus, tmp_path / "prepared")
    env = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "HF_HUB_OFFLINE": "1"}
    env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = QUICK | {"training.max_steps": 150, "training.tokens_per_step": 64, "training.warmup_steps": 2}
    settings |= {"training.save_steps": 999, "training.eval_steps": 999}

    def start():
        with (tmp_path / "log").open("w") as log:
            command = ["bash", "train.sbatch", *as_options(settings)]
            return subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, stderr=log)

    job = start()
    while job.poll() is None and "step 10/" not in (tmp_path / "log").read_text():
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    job.wait(120)
    assert (tmp_path / "requeued").exists(), (tmp_path / "log").read_text()[-3000:]
    assert 10 <= step_of(last_whole_checkpoint(tmp_path / "my-model")) < 150

    (tmp_path / "requeued").unlink()
    assert start().wait(300) == 0, (tmp_path / "log").read_text()[-3000:]
    assert json.loads((tmp_path / "my-model/_run.json").read_text())["finished"]
    assert not (tmp_path / "requeued").exists()
    tries = [EventAccumulator(str(folder)).Reload() for folder in (tmp_path / "my-model/runs").iterdir()]
    assert {event.step for events in tries for event in events.Scalars("train/loss")} >= set(range(5, 151, 5))
