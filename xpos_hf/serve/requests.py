"""The schemas of requests. An unsupported field or value is refused by name, so that none is silently ignored."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, model_validator

from .limits import MAX_CHOICES, MAX_MESSAGES, check_size
from .refusals import Refusal

Object = dict[str, Any]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Count = Annotated[int, Field(ge=1, le=128)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Nothing = Annotated[list[Any], Field(max_length=0)]

# Pydantic would otherwise make an error of its own for each wrong item.
Ids = Annotated[list[int], Field(fail_fast=True)]
EndIds = Annotated[list[Annotated[int, Field(ge=0, le=2**31)]], Field(fail_fast=True, max_length=1024)]
Stops = Annotated[list[Stop], Field(fail_fast=True, max_length=64)]
Texts = Annotated[list[str], Field(fail_fast=True, max_length=MAX_CHOICES)]
RowsOfIds = Annotated[list[Ids], Field(fail_fast=True, max_length=MAX_CHOICES)]
Messages = Annotated[list[Object], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given: Any) -> Any:
        return {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        check_size(body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        if not problem["loc"]:
            raise Refusal(f"The request is malformed: {problem['msg']}.")
        name = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and "-" not in str(part))
        reason = "this server does not support it" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise Refusal(f"The field {name[:200]} is refused: {reason}.", str(problem["loc"][0])[:200])


class Generation(_Fields):
    """The fields of `GenerationConfig` that a client may set. Others could load models and run their code."""

    max_new_tokens: int | None = Field(default=None, ge=1)
    min_new_tokens: int | None = Field(default=None, ge=0, le=2**31)
    eos_token_id: Annotated[int, Field(ge=-1, le=2**31)] | EndIds | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=0, le=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    no_repeat_ngram_size: int | None = Field(default=None, ge=0, le=100)
    stop_strings: Stop | Stops | None = Field(default=None, exclude=True)
    seed: Seed | None = Field(default=None, exclude=True)
    # What a saved one says of itself. `transformers chat` sends them.
    transformers_version: str | None = Field(default=None, exclude=True)
    from_model_config: bool | None = Field(default=None, alias="_from_model_config", exclude=True)


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: Seed | None = None
    generation_config: Json[Generation] | None = None
    # Requests share their caches and search indexes only if they agree in these.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def scope(self) -> bytes:
        """The key under which requests may share caches. It is a digest, since the caches store it."""
        return hashlib.sha256(json.dumps([self.user, self.safety_identifier, self.prompt_cache_key]).encode()).digest()


class ChoicesRequest(Request):
    """What chats and completions have in common."""

    n: Count = 1
    stop: Stop | Stops | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}


class CompletionRequest(ChoicesRequest):
    prompt: str | Ids | Texts | RowsOfIds = ""
    max_tokens: int | None = Field(default=None, ge=0)
    best_of: Count | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    suffix: Literal[""] = ""


class TextFormat(_Fields):
    type: Literal["text"]


class ToolsRequest(Request):
    """What chats and responses have in common. Nothing here constrains the model's tokens, or stores its replies."""

    tools: Annotated[list[Object], Field(fail_fast=True)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    metadata: dict[str, str] | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"


class ChatRequest(ChoicesRequest, ToolsRequest):
    messages: Messages
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: Object = {}
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = []
    response_format: TextFormat | None = None


class TextOptions(_Fields):
    format: TextFormat | None = None


class ResponseRequest(ToolsRequest):
    input: Annotated[str, Field(min_length=1)] | Messages
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: TextOptions | None = None
    include: Nothing = []
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
