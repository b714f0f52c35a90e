"""Starting and stopping the server."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from typing import Any

from ..chat.embeddings import embedder_for
from ..chat.prompts import reread_budget
from ..chat.reranking import reranker_for
from ..cpu.step.compiled_forward import CompiledForward
from ..cpu.threads import release_cpu_threads
from ..errors import InputError, first_line
from ..support.loading import load_config, load_for_generation, load_tokenizer, override, parse_device
from ..support.signals import handling, stop
from .cache_rows import can_batch
from .engine import Engine
from .limits import MAX_REQUEST_BYTES
from .request_prompts import RequestPrompts
from .service import Service

try:
    import uvicorn

    from .access import key_for
    from .gate import Gate
    from .routes import routes
except ImportError as missing:
    raise InputError(f'The server needs the extra "serve": pip install ".[serve]" ({first_line(missing)}).') from None

logger = logging.getLogger(__name__)

# With a low limit on tokens, a request may hold so much for each of them.
_BYTES_PER_TOKEN = 12
_BYTES_BESIDE_TEXT = 100_000

# In a prompt or a reply. Look-back and full attention store every token.
_MAX_TOKENS = 2**20
_MAX_STORED_TOKENS = 2**17


class Server(uvicorn.Server):
    def __init__(self, service: Service, max_tokens: int, api_key: str | None, host: str = "localhost") -> None:
        max_bytes = min(MAX_REQUEST_BYTES, _BYTES_BESIDE_TEXT + _BYTES_PER_TOKEN * max_tokens)
        self._gate = Gate(routes(service), max_bytes, api_key, host)
        super().__init__(
            uvicorn.Config(self._gate, log_level="error", lifespan="off", ws="none", timeout_graceful_shutdown=3)
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping, with %d request(s) open.", len(self.server_state.tasks))
        self._gate.stopping.set()
        await asyncio.sleep(0)
        await super().shutdown(sockets)


def serve(
    name: str,
    host: str,
    port: int,
    max_tokens: int | None,
    users: int,
    embeddings: str | None = None,
    reranker: str | None = None,
    api_key: str | None = None,
    cache_mib: int = 1024,
    served_name: str | None = None,
    **loading: Any,
) -> None:
    """Load the model `name` and serve it until Ctrl-C.

    Clients ask for the model by `served_name`, which defaults to `name`. `loading` goes to `load_for_generation`.
    """
    served_name = served_name or name
    config = _checked_config(name, loading)
    device = parse_device(loading.get("device"))
    if device.type == "mps":  # Only one thread may call it, and the search models run in the requests' threads.
        device = parse_device("cpu")
    search = (
        embedder_for(embeddings, reread_budget(config), device),
        reranker_for(reranker, reread_budget(config), device),
    )
    max_tokens = max_tokens or (_MAX_STORED_TOKENS if config.keeps_every_key else _MAX_TOKENS)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from None

    with listener, handling(signal.SIGTERM, stop):
        model = load_for_generation(name, **loading)
        if isinstance(model.forward, CompiledForward):  # The compiler gives way to requests, so it starts before them.
            model.forward.start_compiling()
        tokenizer = load_tokenizer(name)
        release_cpu_threads()
        # The model's thread gives the interpreter up at every operation, and would wait 5 ms to get it back.
        sys.setswitchinterval(0.0002)
        gc.freeze()  # A collection stops all threads, and would go through all of torch's objects each time.
        api_key = key_for(listener.getsockname()[0], api_key)
        if not can_batch(config):
            logger.info("This model cannot be batched, so requests are answered one by one.")
        if (model.generation_config.num_beams or 1) > 1:
            logger.warning("The model's num_beams is ignored, since the server does not support beam search.")
        prompts = RequestPrompts(model.config, tokenizer, max_tokens, users, *search)
        with Engine(model, users, cache_mib << 20) as engine:
            service = Service(served_name, model, tokenizer, prompts, engine, max_tokens)
            server = Server(service, max_tokens, api_key, host)
            address = f"[{host}]" if ":" in host else host
            logger.info("Serving the model %r at http://%s:%d/v1", served_name, address, listener.getsockname()[1])
            server.run(sockets=[listener])


def _checked_config(name: str, loading: dict[str, Any]) -> Any:
    config = load_config(name)
    if config.model_type != "xpos":
        raise InputError(
            f"{name} is a {config.model_type} model. Convert it with `xpos-hf convert`, or use `transformers serve`."
        )
    override(config, {key: value for key, value in loading.items() if key not in ("device", "dtype")})
    try:
        config.check_values()
    except ValueError as error:
        raise InputError(str(error)) from None
    return config
