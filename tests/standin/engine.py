#!/usr/bin/env python3
"""A stand-in for the `vllm` executable, modelled on vLLM 0.32: `engine.py serve MODEL [flags]`.

One file, standard library only (Python 3.9), so that it can be copied to a host or into an image.
Each setting of DEFAULTS is read from STANDIN_<NAME> at start, and can be changed while serving with
`POST /standin/fault {"name": value}`. `GET /standin/launch` and `/standin/stats` say what the engine saw.
"""

import argparse
import asyncio
import collections
import contextlib
import http
import json
import os
import random
import signal
import ssl
import sys
import time
import zlib

DEFAULTS = {
    "version": "0.32.0",
    "load_seconds": 0.0,  # the port stays closed this long
    "fail_start": "",  # the root cause of a failed start, such as "torch.OutOfMemoryError: HIP out of memory"
    "reject_flag": "",  # such as "--swap-space": exit 2, as argparse does, when it is given
    "print_env": "",  # the name of a variable whose value is logged at start
    "ttft_ms": 0.0,
    "itl_ms": 0.0,  # between events
    "tokens_per_event": 1,  # above 1, the speculative-decoding counters move too
    "delta": "content",  # the field that chat tokens come in: content, reasoning or tool_calls
    "health_seconds": 0.0,  # how long /health takes
    "hang": False,  # generation stops; /health stays 200
    "crash": False,  # open streams get an error event, the server exits 0, the worker lives on
    "stream_fault": "",  # error, empty, cut, unfinished, stall, endless_line, garbage, no_usage or http_500
    "fault_every": 1,  # stream_fault and garble_prompts_over hit one request in this many
    "nonsense": False,  # healthy, fast and wrong, as with random weights
    "logprob_drift": 0.0,  # a bias of up to this much on each log-probability, as from a wrong setting
    "logprob_noise": 0.0,  # the deviation of each log-probability from one request to the next
    "garble_prompts_over": 0,  # replies to prompts of more tokens than this are noise
    "garble_outputs_after": 0,  # and so is each token after this many
}
VOCABULARY = 49152
CACHE_BLOCK = 16
ANSWER = (" Paris", ".", " Paris", " is", " the", " capital", " of", " France", ".")
ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
GUARDED = ("/v1", "/v2", "/inference", "/cohere")
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
COUNTERS = ("prefix_cache_queries_total", "prefix_cache_hits_total", "num_preemptions_total")
COUNTERS += ("prompt_tokens_total", "generation_tokens_total", "request_success_total")
SPECULATIVE = [f"spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]


class RefusedError(Exception):
    def __init__(self, code, message, param=None):
        kind = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}[code]
        self.code = code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def log(message, process="APIServer", level="INFO"):
    print(f"({process} pid={os.getpid()}) {level} {time.strftime('%m-%d %H:%M:%S')} {message}", flush=True)


def setting(name, value):
    kind = type(DEFAULTS[name])
    return str(value).lower() in ("1", "true", "yes") if kind is bool else kind(value)


def tokenize(text):
    """A word is a token, and `t123` is token 123."""
    return [
        int(word[1:]) if word[0] == "t" and word[1:].isdecimal() else zlib.crc32(word.encode()) % VOCABULARY
        for word in text.split()
    ]


def prompt_tokens(request):
    if "messages" in request:
        turns = [[1, *tokenize(f"{turn['role']} {turn['content']}"), 2] for turn in request["messages"]]
        return [token for turn in turns for token in turn]
    prompt = request["prompt"] if "prompt" in request else request["input"]
    tokens = tokenize(prompt) if isinstance(prompt, str) else prompt
    if not tokens:
        raise RefusedError(400, "The decoder prompt cannot be empty")
    if max(tokens) >= VOCABULARY:
        raise RefusedError(400, f"Token id {max(tokens)} is out of vocabulary")
    return tokens


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def nulls(*names):
    return dict.fromkeys(names)


class Language:
    """A toy model for requests that ask for log-probabilities: it repeats what followed a word before."""

    def __init__(self, settings, noise):
        self.settings, self.noise, self.last, self.followers = settings, noise, "", {}

    def read(self, word):
        self.followers[self.last], self.last = word, word

    def top(self, garbled=False):
        """The likeliest next words, in order."""
        dice = random.Random(self.last + "!" * (garbled or self.settings["nonsense"]))
        words = [f"t{n}" for n in dice.sample(range(VOCABULARY), 5)]
        if self.settings["nonsense"]:
            return {word: -10.7 - rank / 100 for rank, word in enumerate(words)}
        if not garbled:
            words[0] = self.followers.get(self.last, words[0])
        top = {}
        for rank, word in enumerate(words):
            error = self.settings["logprob_drift"] * dice.random() + abs(
                self.noise.gauss(0, self.settings["logprob_noise"])
            )
            top[word] = -0.3 - 1.2 * rank - error
        return top


class Exchange:
    """One request and the writing of its reply."""

    def __init__(self, reader, writer, head):
        self.reader, self.writer = reader, writer
        first, *lines = head.decode("latin-1").strip().split("\r\n")
        self.method, target, _ = first.split(" ")
        self.path = target.partition("?")[0]
        self.headers = {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self.close = self.headers.get("connection", "").lower() == "close"
        self.body = b""

    def start(self, code, *headers):
        lines = [f"HTTP/1.1 {code} {http.HTTPStatus(code).phrase}", "server: uvicorn", *headers]
        self.writer.write("\r\n".join(lines + ["connection: close"] * self.close + ["", ""]).encode())

    def reply(self, body, code=200):
        kind = "text/plain; version=0.0.4; charset=utf-8" if isinstance(body, str) else "application/json"
        data = (body if isinstance(body, str) else compact(body)).encode()
        self.start(code, f"content-length: {len(data)}", *[f"content-type: {kind}"] * bool(data))
        self.writer.write(data)

    def check_connected(self):
        if self.reader.at_eof() or self.writer.is_closing():
            raise ConnectionResetError

    def chunk(self, text):
        self.check_connected()
        data = text.encode()
        self.writer.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, text):
        self.chunk(f"data: {text}\n\n")

    def end_stream(self):
        self.event("[DONE]")
        self.chunk("")


class Engine:
    def __init__(self, flags, settings, worker_pid):
        self.flags, self.settings, self.worker_pid = flags, settings, worker_pid
        self.names = flags.served_model_name or [flags.model]
        self.counts = collections.Counter()
        self.cached_blocks = set()
        self.last_request = None
        self.open_exchanges = 0
        self.draining = self.silenced = False
        self.stop = asyncio.Event()
        self.routes = {
            "GET /health": self.health,
            "GET /ping": self.health,
            "GET /version": lambda _: {"version": self.settings["version"]},
            "GET /v1/models": self.models,
            "GET /metrics": self.metrics,
            "POST /tokenize": self.tokenize,
            "POST /detokenize": lambda x: {"prompt": "".join(f" t{n}" for n in self.parse(x)["tokens"])},
            "POST /standin/fault": self.fault,
            "GET /standin/launch": self.launch,
            "GET /standin/stats": self.stats,
        }
        if flags.runner == "pooling" or flags.convert == "embed" or flags.task == "embed":
            self.routes["POST /v1/embeddings"] = self.embed
        else:
            self.routes["POST /v1/completions"] = self.routes["POST /v1/chat/completions"] = self.generate

    async def connection(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                exchange = Exchange(reader, writer, await reader.readuntil(b"\r\n\r\n"))
                exchange.body = await reader.readexactly(int(exchange.headers.get("content-length", 0)))
                self.open_exchanges += 1
                try:
                    await self.answer(exchange)
                    await writer.drain()
                finally:
                    self.open_exchanges -= 1
                if exchange.close:
                    return

    async def answer(self, exchange):
        key = self.flags.api_key or os.environ.get("VLLM_API_KEY")
        route = self.routes.get(f"{exchange.method} {exchange.path}")
        authorized = not key or exchange.headers.get("authorization") == f"Bearer {key}"
        if exchange.path.startswith(GUARDED) and not authorized:
            exchange.reply({"error": "Unauthorized"}, 401)
        elif route is None:
            exchange.reply({"detail": "Not Found"}, 404)
        else:
            try:
                body = route(exchange)
                body = await body if asyncio.iscoroutine(body) else body
                if body is not None:
                    exchange.reply(body)
            except RefusedError as refusal:
                exchange.reply(refusal.body, refusal.code)
            except (ValueError, KeyError, TypeError) as error:
                exchange.reply(RefusedError(400, f"1 validation error: {error!r}").body, 400)

    def parse(self, exchange):
        if "json" not in exchange.headers.get("content-type", ""):
            raise RefusedError(400, "Unsupported Media Type: Only 'application/json' is allowed")
        request = json.loads(exchange.body)
        if request.get("model") not in (None, *self.names):
            message = (
                f"The model `{request['model']}` does not exist. Valid aliases: {', '.join(self.names)}."
            )
            raise RefusedError(404, message, "model")
        return request

    async def health(self, _):
        await asyncio.sleep(self.settings["health_seconds"])
        return ""

    def models(self, _):
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm", "root": self.flags.model}
        card.update(parent=None, max_model_len=self.flags.max_model_len, permission=[])
        return {"object": "list", "data": [{"id": name, **card} for name in self.names]}

    def metrics(self, _):
        lines = []
        for name in (*GAUGES, *COUNTERS, *SPECULATIVE * (self.settings["tokens_per_event"] > 1)):
            kind = "gauge" if name in GAUGES else "counter"
            reason = 'finished_reason="length",' * (name == "request_success_total")
            labels = f'engine="0",{reason}model_name={json.dumps(self.names[0])}'
            lines += [f"# TYPE vllm:{name} {kind}", f"vllm:{name}{{{labels}}} {float(self.counts[name])}"]
        return "\n".join(lines) + "\n"

    def tokenize(self, exchange):
        tokens = prompt_tokens(self.parse(exchange))
        limit = self.flags.max_model_len
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None}

    def fault(self, exchange):
        self.settings.update({name: setting(name, x) for name, x in json.loads(exchange.body).items()})
        if self.settings["crash"]:
            self.stop.set()
        return self.settings

    def launch(self, _):
        return {
            "argv": sys.argv[1:],
            "env": dict(os.environ),
            "pid": os.getpid(),
            "workerPid": self.worker_pid,
        }

    def stats(self, _):
        return {
            "requests": self.counts["requests"],
            "running": self.counts["num_requests_running"],
            "peakRunning": self.counts["peak_running"],
            "lastRequest": self.last_request,
        }

    async def step(self, exchange, milliseconds):
        """Take the time of one engine step, which is for ever while hung."""
        await asyncio.sleep(milliseconds / 1000)
        while (self.settings["hang"] or self.silenced) and not self.settings["crash"]:
            exchange.check_connected()
            await asyncio.sleep(0.02)
        if self.settings["crash"]:
            raise RefusedError(500, ENGINE_DEAD)

    def admit(self, request, wanted):
        tokens, limit = prompt_tokens(request), self.flags.max_model_len
        if self.draining:
            raise RefusedError(500, ENGINE_DEAD)
        if wanted > limit:
            message = f"max_tokens={wanted} cannot be greater than max_model_len={limit}."
            raise RefusedError(400, message + " Please request fewer output tokens.", "max_tokens")
        if len(tokens) + wanted > limit:
            message = f"This model's maximum context length is {limit} tokens. However, your prompt contains"
            raise RefusedError(400, f"{message} at least {len(tokens)} input tokens.", "input_tokens")
        self.last_request = request
        self.counts["requests"] += 1
        return tokens

    def prefill(self, tokens, salt):
        self.counts.update(prompt_tokens_total=len(tokens), prefix_cache_queries_total=len(tokens))
        block = salt
        for end in range(CACHE_BLOCK, len(tokens) + 1, CACHE_BLOCK):
            block = hash((block, *tokens[end - CACHE_BLOCK : end]))
            self.counts["prefix_cache_hits_total"] += CACHE_BLOCK * (block in self.cached_blocks)
            self.cached_blocks.add(block)

    async def decode(self, exchange, request, tokens, wanted):
        """Yield (text, finish reason) for each engine step."""
        await self.step(exchange, self.settings["ttft_ms"])
        self.prefill(tokens, request.get("cache_salt"))
        made = 0
        while made < wanted:
            width = self.settings["tokens_per_event"] if made else 1
            count = min(width, wanted - made)
            if made:
                await self.step(exchange, self.settings["itl_ms"])
            if width > 1:
                self.counts.update({SPECULATIVE[0]: 1, SPECULATIVE[1]: width, SPECULATIVE[2]: count - 1})
            words = (" zq",) if self.settings["nonsense"] else ANSWER
            text = "".join(words[(made + n) % len(words)] for n in range(count))
            made += count
            self.counts["generation_tokens_total"] += count
            yield text, "length" if made == wanted else None
        self.counts["request_success_total"] += 1

    async def embed(self, exchange):
        request = self.parse(exchange)
        given = request["input"]
        inputs = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        count = sum(len(self.admit({"input": one}, 0)) for one in inputs)
        await self.step(exchange, self.settings["ttft_ms"])
        self.counts.update(prompt_tokens_total=count, request_success_total=len(inputs))
        data = [{"index": n, "object": "embedding", "embedding": [0.6, 0.8]} for n in range(len(inputs))]
        usage = {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0}
        return {**self.envelope("embd", "list"), "data": data, "usage": usage}

    def envelope(self, prefix, kind):
        name = f"{prefix}-{os.urandom(8).hex()}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self.names[0]}

    async def generate(self, exchange):
        request = self.parse(exchange)
        chat = "chat" in exchange.path
        if chat != ("messages" in request):
            raise KeyError("messages" if chat else "prompt")
        wanted = request.get("max_completion_tokens") or request.get("max_tokens") or 16
        tokens = self.admit(request, wanted)
        total = len(tokens) + wanted
        usage = {"prompt_tokens": len(tokens), "total_tokens": total, "completion_tokens": wanted}
        spared = self.counts["requests"] % self.settings["fault_every"]
        fault = "" if spared else self.settings["stream_fault"]
        if fault == "http_500":
            raise RefusedError(500, ENGINE_DEAD)
        gauge = "num_requests_waiting" if self.settings["hang"] else "num_requests_running"
        self.counts[gauge] += 1
        self.counts["peak_running"] = max(self.counts["peak_running"], self.counts["num_requests_running"])
        try:
            steps = self.decode(exchange, request, tokens, wanted)
            if not chat and request.get("logprobs") is not None:
                return await self.scored_reply(request, steps, usage, not spared)
            if not request.get("stream"):
                return self.whole_reply(chat, "".join([text async for text, _ in steps]), usage)
            report_usage = (request.get("stream_options") or {}).get("include_usage") and fault != "no_usage"
            return await self.stream(exchange, chat, steps, usage if report_usage else None, fault)
        finally:
            self.counts[gauge] -= 1

    async def scored_reply(self, request, steps, usage, is_hit):
        if request["logprobs"] > self.flags.max_logprobs:
            raise RefusedError(400, f"Requested sample logprobs of {request['logprobs']}, which is too many")
        model, rows = Language(self.settings, random.Random(self.counts["requests"])), []
        for word in request["prompt"].split():
            rows += [(word, model.top() if rows else None)] if request.get("echo") else []
            model.read(word)
        too_long = is_hit and 0 < self.settings["garble_prompts_over"] < usage["prompt_tokens"]
        async for _ in steps:
            pass
        for made in range(usage["completion_tokens"]):
            top = model.top(garbled=too_long or 0 < self.settings["garble_outputs_after"] <= made)
            rows.append((next(iter(top)), top))
            model.read(rows[-1][0])

        def name(word):
            return (
                f"token_id:{tokenize(word)[0]}" if request.get("return_tokens_as_token_ids") else f" {word}"
            )

        reply = self.whole_reply(False, "".join(f" {word}" for word, _ in rows), usage)
        reply["choices"][0]["logprobs"] = {
            "tokens": [name(word) for word, _ in rows],
            "token_logprobs": [top and top.get(word, -11.0) for word, top in rows],
            "top_logprobs": [top and {name(word): value for word, value in top.items()} for _, top in rows],
        }
        return reply

    def whole_reply(self, chat, text, usage):
        choice = {"index": 0, "finish_reason": "length", **nulls("logprobs", "stop_reason", "token_ids")}
        if chat:
            reply = self.envelope("chatcmpl", "chat.completion")
            choice["message"] = {"role": "assistant", "content": text}
        else:
            reply = self.envelope("cmpl", "text_completion")
            choice.update(nulls("prompt_logprobs", "prompt_token_ids", "routed_experts"), text=text)
        usage = {**usage, **nulls("prompt_tokens_details", "completion_tokens_details")}
        reply.update(choices=[choice], usage=usage, system_fingerprint=f"vllm-{self.settings['version']}")
        return {**reply, **nulls("service_tier", "kv_transfer_params", "ec_transfer_params", "metrics")}

    def streamed_choice(self, chat, text, finish):
        choice = {"index": 0, "logprobs": None, "finish_reason": finish, "token_ids": None}
        if not chat:
            return {"index": 0, "text": text, **choice, **nulls("stop_reason", "prompt_token_ids")}
        field = self.settings["delta"]
        delta = {field: [{"index": 0, "function": {"arguments": text}}] if field == "tool_calls" else text}
        return {"index": 0, "delta": delta, **choice, **nulls(*["stop_reason"] * bool(finish))}

    async def stream(self, exchange, chat, steps, usage, fault):
        exchange.start(200, "content-type: text/event-stream; charset=utf-8", "transfer-encoding: chunked")
        if fault == "empty":
            return exchange.end_stream()
        kind = ("chatcmpl", "chat.completion.chunk") if chat else ("cmpl", "text_completion")
        head = self.envelope(*kind)

        def send(choices, **rest):
            exchange.event(compact({**head, "choices": choices, **rest}))

        events = 0
        try:
            async for text, finish in steps:
                if chat and not events:
                    role = {"role": "assistant", "content": ""}
                    opener = {"index": 0, "delta": role, **nulls("logprobs", "finish_reason")}
                    send([opener], prompt_token_ids=None, prompt_text=None)
                send([self.streamed_choice(chat, text, finish)])
                events += 1
                if events == 2 and fault not in ("", "no_usage"):
                    return await self.break_stream(exchange, fault)
            if usage:
                send([], usage=usage, system_fingerprint=f"vllm-{self.settings['version']}")
        except RefusedError as refusal:
            exchange.event(json.dumps(refusal.body))
        return exchange.end_stream()

    async def break_stream(self, exchange, fault):
        if fault == "error":
            raise RefusedError(500, ENGINE_DEAD)
        if fault == "cut":
            exchange.close = True
        elif fault == "unfinished":  # as a proxy ends a reply whose upstream has gone
            exchange.chunk("")
        elif fault == "garbage":
            exchange.event("<html>Bad gateway</html>")
            exchange.end_stream()
        while fault in ("stall", "endless_line"):
            exchange.check_connected()
            if fault == "endless_line":
                exchange.chunk("x" * 262144)
                await exchange.writer.drain()
            await asyncio.sleep(0.005)

    async def wait_until_idle(self, seconds):
        deadline = time.monotonic() + seconds
        while self.open_exchanges and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def serve(self):
        tls = None
        if self.flags.ssl_certfile:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(self.flags.ssl_certfile, self.flags.ssl_keyfile)
        address = self.flags.host, self.flags.port
        server = await asyncio.start_server(self.connection, *address, ssl=tls, backlog=2048)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop.set)
        log("Application startup complete.")
        if not self.settings["crash"]:
            await self.stop.wait()
        if self.settings["crash"]:
            server.close()
            log(f"vllm.v1.engine.exceptions.EngineDeadError: {ENGINE_DEAD}", level="ERROR")
            await self.wait_until_idle(2)
            return
        log("Shutting down")
        self.draining = True
        await self.wait_until_idle(self.flags.shutdown_timeout)
        server.close()
        self.silenced = True
        end_worker(self.worker_pid)
        await self.wait_until_idle(float("inf"))


def start_worker():
    pid = os.fork()
    if pid == 0:
        time.sleep(6 * 3600)  # bounded, so that a test which dies cannot leak it for good
        os._exit(0)
    return pid


def end_worker(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def fail_start(cause):
    """As in vLLM, the engine core logs the cause and the API server's own traceback buries it."""
    frames = [f'  File "/opt/vllm/v1/engine/core.py", line {n}, in run_engine_core' for n in range(700, 730)]
    for line in ("EngineCore failed to start.", "Traceback (most recent call last):", *frames, cause):
        log(f"[core.py:1108] {line}", "EngineCore", "ERROR")
    last = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
    for line in ("Traceback (most recent call last):", *frames, last):
        print(f"(APIServer pid={os.getpid()}) {line}", file=sys.stderr)
    sys.exit(1)


def parse_flags(settings):
    parser = argparse.ArgumentParser(prog="vllm", usage="vllm [-h] [-v] {serve} ...", allow_abbrev=False)
    parser.add_argument("-v", "--version", action="version", version=settings["version"])
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--max-model-len", type=lambda x: int(x) if x.isdecimal() else 32768, default=2048)
    parser.add_argument("--max-logprobs", type=int, default=20)
    parser.add_argument("--shutdown-timeout", type=int, default=0)
    for name in ("api-key", "runner", "convert", "task", "ssl-certfile", "ssl-keyfile"):
        parser.add_argument(f"--{name}")
    rejected = settings["reject_flag"].lstrip("-")
    for argument in sys.argv[1:]:
        if rejected and argument.partition("=")[0].lstrip("-") == rejected:
            parser.error(f"unrecognized arguments: {argument}")
    return parser.parse_known_args()[0]


def main():
    settings = {key: setting(key, os.getenv(f"STANDIN_{key.upper()}", x)) for key, x in DEFAULTS.items()}
    flags = parse_flags(settings)
    log(f"vLLM API server version {settings['version']}")
    if settings["print_env"]:
        log(f"{settings['print_env']}={os.environ.get(settings['print_env'])}")
    worker_pid = start_worker()
    log(f"Starting to load model {flags.model}...", "EngineCore")
    time.sleep(settings["load_seconds"])

    async def serve():
        await Engine(flags, settings, worker_pid).serve()

    if settings["fail_start"]:
        end_worker(worker_pid)
        fail_start(settings["fail_start"])
    try:
        asyncio.run(serve())
    except OSError:  # the port is taken
        end_worker(worker_pid)
        raise


if __name__ == "__main__":
    main()
