"""Tells secrets from settings, so that no value of one reaches a document or a message."""

import re
from collections.abc import Iterable

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}

_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|KEY_ID)$", re.IGNORECASE)
_VALUE = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,})"
    r"|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # a URL's password
    r"|(?<=Bearer )\S+"
    r'|(password|secret|api_key|access_key|hf_token)"\s?:\s?"[^"]+'  # within JSON
)
_HUB_TOKEN_NAMES = ("HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
_SHORTEST = 8  # a shorter secret would be found in innocent text


def secret_variable(name: str, value: str) -> str | None:
    """The name to refer to it by, if the variable holds a secret."""
    if name in _HUB_TOKEN_NAMES:
        return "HF_TOKEN"
    is_setting = name.startswith("VLLM_") and name.endswith("_TOKEN")  # a model's tokens
    return name if (_NAME.search(name) and not is_setting) or holds_secret(value) else None


def holds_secret(text: str, known: Iterable[str] = ()) -> bool:
    """`known` are values that the same text gives as secrets."""
    return bool(_VALUE.search(text)) or any(len(each) >= _SHORTEST and each in text for each in known)


def redact(text: str) -> str:
    return _VALUE.sub("***", text)
