"""Makes the bytes of each request from the run's seed and the request's number."""

import json
import random
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .task import RandomPrompts, Row, Task

# So many words of a prompt are drawn one by one, which makes it unique. The rest are a cheap run.
_DRAWN_WORDS = 12


class Request(NamedTuple):
    data: bytes
    input_len: int
    output_len: int


class Requests:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._heads = [_head(target.url, target.headers) for target in task.targets]
        self._prefix = ""
        if isinstance(task.prompts, RandomPrompts):
            draw = random.Random(f"prefix {task.seed}")
            self._prefix = "".join(draw.choices(task.prompts.words, k=task.prompts.prefix_len))

    def build(self, number: int, target: int, keep_alive: bool) -> Request:
        task = self._task
        body: dict[str, Any] = {"model": task.targets[target].model}
        if isinstance(task.prompts, RandomPrompts):
            row = self._random_row(task.prompts, number)
        else:
            # A file's prompts cannot be fresh, so each pass over it gets a prefix cache of its own.
            lap, index = divmod(number, len(task.prompts))
            row, body["cache_salt"] = task.prompts[index], f"gpufleet-{task.seed}-{lap}"
        if task.chat:
            body["messages"] = [{"role": "user", "content": [{"type": "text", "text": row.prompt}]}]
            body["max_completion_tokens"] = row.output_len
        else:
            body.update(prompt=row.prompt, max_tokens=row.output_len)
        body.update(stream=True, stream_options={"include_usage": True})
        body = {name: value for name, value in {**body, **task.body}.items() if value is not None}
        data = json.dumps(body).encode()
        closing = b"" if keep_alive else b"connection: close\r\n"
        message = b"%b%bcontent-length: %d\r\n\r\n%b" % (self._heads[target], closing, len(data), data)
        return Request(message, row.input_len, row.output_len)

    def _random_row(self, prompts: RandomPrompts, number: int) -> Row:
        draw = random.Random(self._task.seed << 40 | number)
        count = max(0, draw.randint(*prompts.input_range) - prompts.overhead)
        words = draw.choices(prompts.words, k=min(count, _DRAWN_WORDS))
        while len(words) < count:
            start = draw.randrange(len(prompts.words))
            words += prompts.words[start : start + count - len(words)]
        length = prompts.overhead + prompts.prefix_len + count
        return Row(prompts.lead + self._prefix + "".join(words), length, draw.randint(*prompts.output_range))


def _head(url: str, headers: dict[str, str]) -> bytes:
    parts = urlsplit(url)
    path = f"{parts.path}?{parts.query}" if parts.query else parts.path
    fields = {"host": parts.netloc, "user-agent": "gpufleet", "content-type": "application/json", **headers}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), ""]
    return "\r\n".join(lines).encode()
