"""Tells secrets from settings, so that no value of one reaches a document or a message."""

import re

_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|(ACCESS|SECRET|PRIVATE)_KEY(_ID)?)$", re.I)
_VALUE = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,})|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"
)
_HUB_TOKEN_NAMES = ("HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}


def secret_variable(name: str, value: str) -> str | None:
    """The name to refer to it by, if the variable holds a secret."""
    if name in _HUB_TOKEN_NAMES:
        return "HF_TOKEN"
    is_setting = name.startswith("VLLM_") and name.endswith("_TOKEN")  # a model's tokens
    return name if (_NAME.search(name) and not is_setting) or holds_secret(value) else None


def holds_secret(text: str) -> bool:
    return bool(_VALUE.search(text))


def redact(text: str) -> str:
    return _VALUE.sub("***", text)
