"""Tells secrets from settings, so that no value of one reaches a document or a message."""

import re
from collections.abc import Iterable

SECRET_FLAGS = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}

_NAME = re.compile(
    r"(^|_)(TOKEN|SECRETS?|PASS|(API)?KEYS?|KEY_ID|AUTH|CREDENTIALS?|CONNECTION_STRING)$|_PWD$|PASS(WORD|WD|PHRASE)$",
    re.IGNORECASE,
)
# Narrower, for flags and JSON keys: many of those end in a model's `token` or a map's `key`.
_KEY = (
    r"(?i:pass(?:word|wd|phrase)|secret|credentials?|authorization|(?:api|access|secret|private|account)[-_]?key"
    r'|(?:hf|hub|api|auth|access|session|bearer)[-_]?token|(?<=[".])token)'
)
_VALUE = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,})"
    r"|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # a URL's password
    r"|(?<=Bearer )\S+"
    r"|(?<=[?&])(?i:token|sig|(x-amz-)?signature|api_?key)=[^&\s]+"  # a signed URL
    rf'|{_KEY}"\s?:\s?"[^"]+'  # within JSON
)
_HUB_TOKEN_NAMES = ("HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
_SHORTEST = 8  # a shorter secret would be found in innocent text


def secret_variable(name: str, value: str) -> str | None:
    """The name to refer to it by, if the variable holds a secret."""
    if name in _HUB_TOKEN_NAMES:
        return "HF_TOKEN"
    is_setting = name.startswith("VLLM_") and name.endswith("_TOKEN")  # a model's tokens
    is_setting |= value.lower() in ("0", "1", "true", "false") and not name.endswith(("TOKEN", "KEY"))
    is_setting |= value.startswith("/") and name.endswith("CREDENTIALS")  # the file that holds them
    return name if (_NAME.search(name) and not is_setting) or holds_secret(value) else None


def names_secret(flag: str) -> bool:
    """Whether a flag, or its last dotted key, is named like a secret."""
    return bool(re.search(rf"{_KEY}$", flag))


def holds_secret(text: str, known: Iterable[str] = ()) -> bool:
    """`known` are values that the same text gives as secrets."""
    return bool(_VALUE.search(text)) or any(len(each) >= _SHORTEST and each in text for each in known)


def redact(text: str) -> str:
    return _VALUE.sub("***", text)
