"""What a run adds to a checkpoint. Trainer itself saves the weights, optimizer, schedule and random state."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..callbacks.spikes import Spikes

_RUN_STATE = "run_state.json"


class RunState(NamedTuple):
    """The state that a run needs in order to resume, beyond what Trainer saves."""

    stream: dict[str, Any] | None
    spikes: Spikes

    @classmethod
    def read(cls, checkpoint: Path | None) -> "RunState":
        """Read the state from a checkpoint. A field that it lacks gets its initial value."""
        saved = {}
        if checkpoint is not None and (checkpoint / _RUN_STATE).exists():
            saved = json.loads((checkpoint / _RUN_STATE).read_bytes())
        return cls(saved.get("stream"), Spikes(**saved.get("spikes", {})))


def add_to_checkpoint(checkpoint: Path, tokenizer: Any, state: RunState) -> None:
    if not (checkpoint / "tokenizer_config.json").exists():  # Trainer omits it from sharded checkpoints.
        tokenizer.save_pretrained(checkpoint)
    fields = {"stream": state.stream, "spikes": dataclasses.asdict(state.spikes)}
    (checkpoint / _RUN_STATE).write_text(json.dumps(fields))
