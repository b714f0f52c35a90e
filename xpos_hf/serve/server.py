"""Starting Transformers' own OpenAI-compatible server on one xPos model."""

import logging
import signal
import socket
from typing import Any

from transformers import ContinuousBatchingConfig

from ..chat.embeddings import embedder_for
from ..errors import InputError, first_line
from ..model.batching import refusal
from ..support.loading import load_config, one_way_to_recall, parse_device, parse_dtype
from ..support.signals import handling, stop

try:
    import uvicorn
    from transformers.cli.serving.model_manager import ModelManager
    from transformers.cli.serving.server import build_server
    from transformers.cli.serving.utils import GenerationState

    from .engine import Loader
    from .handlers import ChatHandler, ResponsesHandler, TextHandler
    from .memories import Memories
    from .refusals import BodyLimit, bad_request
except ImportError as missing:
    raise InputError(f'The server needs the extra "serve": pip install ".[serve]" ({first_line(missing)}).') from None

logger = logging.getLogger(__name__)

# About a million tokens of English. With a lower limit on tokens, a request may hold so much for each of them.
MAX_REQUEST_BYTES, _BYTES_PER_TOKEN, _BYTES_BESIDE_TEXT = 4_000_000, 12, 100_000

# In a prompt or a reply. Look-back and full attention store every token.
_MAX_TOKENS, _MAX_STORED_TOKENS = 2**20, 2**17

# The stock server also lets any client stop the model's process, and has endpoints for other kinds of model.
_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health", "/load_model")


def serve(
    name: str, host: str, port: int, max_tokens: int | None, users: int, embeddings: str | None = None, **loading: Any
) -> None:
    """Run until Ctrl-C. `loading` is for `load_for_inference`."""
    config = load_config(name)
    if config.model_type != "xpos":
        raise InputError(f"{name} is a {config.model_type} model. `xpos-hf convert` it, or use `transformers serve`.")
    config.update({key: value for key, value in one_way_to_recall(loading).items() if key not in ("device", "dtype")})
    try:
        config.check_values()
    except ValueError as error:
        raise InputError(str(error)) from None
    embedder = embedder_for(embeddings, config.reread_tokens)
    parse_device(loading.get("device")), parse_dtype(loading.get("dtype"))
    max_tokens = max_tokens or (_MAX_TOKENS if config.blockwise and not config.lookback_keys else _MAX_STORED_TOKENS)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from None

    with listener, handling(signal.SIGTERM, stop):
        batching = ContinuousBatchingConfig(max_requests_per_batch=users)
        state = GenerationState(continuous_batching=True, cb_config=batching, max_model_len=max_tokens)
        try:
            models = ModelManager(Loader(name, config, loading), state, force_model=name)
        except RuntimeError as error:  # The model's process reports so.
            raise InputError(first_line(error).removeprefix("InputError: ")) from None
        handlers = [kind(models, state) for kind in (ChatHandler, TextHandler, ResponsesHandler)]
        memories = Memories(users, embedder)
        for handler in handlers:
            handler.memories = memories
        app = build_server(models, *handlers, transcription_handler=None, systemone_handler=None)
        app.add_exception_handler(ValueError, bad_request)
        app.router.routes = [route for route in app.routes if getattr(route, "path", None) in _ENDPOINTS]

        async def stop_if_the_model_died() -> None:
            server.should_exit |= models.is_dead

        limited = BodyLimit(app, min(MAX_REQUEST_BYTES, _BYTES_BESIDE_TEXT + _BYTES_PER_TOKEN * max_tokens))
        options: dict[str, Any] = {"callback_notify": stop_if_the_model_died, "timeout_notify": 1}
        server = uvicorn.Server(uvicorn.Config(limited, log_level="warning", timeout_graceful_shutdown=3, **options))
        if refusal(config):
            logger.info("This model cannot be batched, so requests are answered one by one.")
        address = f"[{host}]" if ":" in host else host
        logger.info("Serving the model %r at http://%s:%d/v1", name, address, listener.getsockname()[1])
        server.run(sockets=[listener])
    if models.is_dead:
        raise InputError("The model's process has died, perhaps for want of memory. See --users and --max-tokens.")
