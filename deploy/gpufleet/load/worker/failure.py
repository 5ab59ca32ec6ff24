"""Why a request failed."""

CONNECT = "connect"
ERROR_EVENT = "error_event"
EMPTY = "empty_stream"
CUT = "cut_stream"
MALFORMED = "malformed"
STALLED = "stalled"
CLIENT_LIMIT = "client_limit"


class RequestError(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


def excerpt(data: bytes) -> str:
    """The start of something that a server sent, on one line and safe to print."""
    text = data[:400].decode(errors="replace")
    return "".join(character if character.isprintable() else " " for character in text).strip()
