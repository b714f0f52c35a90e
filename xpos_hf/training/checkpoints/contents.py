"""What a checkpoint holds. Trainer saves the weights, the optimizer, the schedule and the random numbers' state."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..callbacks.spikes import Spikes

_RUN_STATE = "run_state.json"


class RunState(NamedTuple):
    """What a run needs to resume, beside that."""

    stream: dict[str, Any] | None
    spikes: Spikes

    @classmethod
    def read(cls, checkpoint: Path | None) -> "RunState":
        """A field that a checkpoint lacks starts afresh."""
        saved = {}
        if checkpoint is not None and (checkpoint / _RUN_STATE).exists():
            saved = json.loads((checkpoint / _RUN_STATE).read_bytes())
        return cls(saved.get("stream"), Spikes(**saved.get("spikes", {})))


def add_to_checkpoint(checkpoint: Path, tokenizer: Any, state: RunState) -> None:
    if not (checkpoint / "tokenizer_config.json").exists():  # Trainer leaves it out of sharded ones.
        tokenizer.save_pretrained(checkpoint)
    fields = {"stream": state.stream, "spikes": dataclasses.asdict(state.spikes)}
    (checkpoint / _RUN_STATE).write_text(json.dumps(fields))
