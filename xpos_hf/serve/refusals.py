"""Error responses in the format that OpenAI's clients expect."""

from typing import Any

from ..errors import InputError


class Refusal(InputError):
    """An error that is sent to the client. `param` is the field of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status

    @property
    def body(self) -> dict[str, Any]:
        """Return the response's JSON. Its `detail` is for Transformers' own client."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": None}, "detail": str(self)}
