"""Finds the shell statements in a page: without its fences, prompts, logs and sentences."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from gpufleet.importers.draft import Draft
from gpufleet.importers.pasted.repairs import new_side, with_backslash, with_json_quoted
from gpufleet.importers.pasted.syntax import MAX_STATEMENT_BYTES, Parser, Statement, mark_placeholders
from gpufleet.model.errors import InputError

LAUNCH = re.compile(r"\bvllm\s+(serve|bench)\b|api_server|\b(docker|podman)\s+(container\s+)?(run|exec)\b")
MAX_LINES = 50_000
MAX_STATEMENT_LINES = 400

_PROGRAMS = (
    r"export|unset|declare|local|readonly|set|:|\[\[?|cd|source|\.|cat|echo|eval|sudo|nohup|env|exec|time(out)?"
    r"|numactl|taskset|setsid|stdbuf|srun|nsys|rocprof(v3)?|uvx?|conda|(ba|z)?sh|python[\d.]*|vllm|docker|podman|nerdctl"
    r"|apptainer|singularity"
    r"|pip3?|git|apt(-get)?|hf|huggingface-cli|lm[_-]eval|sysctl|rocm-smi|amd-smi|nvidia-smi|ray"
)
_ASSIGNMENT = r"[A-Za-z_]\w*\+?="
_COMPOUND = (
    r"(if|for|while|until|case)\s.*(\[|\(\(|;\s*(then|do)\b|\sin\s*$|\sin\s+[\d$\"])|(function\s+)?\w+\s*\(\)"
)
_START = re.compile(rf"\(?({_ASSIGNMENT}|{_COMPOUND}|(\S*/)?({_PROGRAMS})(\s|$))")
_MAY_SPAN_LINES = re.compile(
    rf"^((export|local|declare)\s+(-\w+\s+)?)?{_ASSIGNMENT}|^({_COMPOUND})|<<|\s-l?c\s"
)
_PROMPT = re.compile(r"(>\s?)*(\([\w.-]+\)\s*)?((\[?[\w.-]+@[^$#]{1,80}[$#]|[$%\u276f])\s+|!(?=\w))?")
_LABEL = re.compile(r"(([-*]|\d+[.)])\s+)?([A-Za-z][\w ]{0,30}:\s+)?")
_FENCE = re.compile(r"[>\s]*(```|~~~)[^`]*$")
_CONTRACTION = re.compile(r"[A-Za-z]'(s|t|re|ve|ll|d|m)\b")
_CONTINUED = re.compile(r"(?<!\\)\\(\s+#.*|\s*)$")
_FLAG_LINE = re.compile(r"\s*--?[A-Za-z][\w.-]*([=\s]|$)")
# What editors and web pages make of quotes, spaces and double dashes.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ", "\u200b\ufeff")
_LONG_DASH = re.compile(r"(?<=\s)[\u2013\u2014]-?(?=[a-z])")


class Page:
    def __init__(self, text: str, parser: Parser, draft: Draft) -> None:
        if re.search(r"<(html|body|pre|code)[\s>]", text, re.I) and "```" not in text:
            text = _text_of_html(text, draft)
        text = _LONG_DASH.sub("--", text.translate(_TYPOGRAPHY))
        if text.count("\n") >= MAX_LINES:
            raise draft.error(f"has more than {MAX_LINES} lines; paste only the commands")
        lines = map(with_backslash, new_side(text.split("\n")))
        self._lines = [line if line.count("```") != 1 else _without_fence(line) for line in lines]
        self._parser, self._draft = parser, draft
        self.refusals: list[InputError] = []

    def statements(self, *, inline: bool) -> Iterator[Statement]:
        """With `inline`, code within sentences counts too."""
        index = 0
        while index < len(self._lines):
            statement, end = self._statement_at(index)
            line = self._lines[index]
            if statement:
                yield statement
                self._note_stranded_flag(index, end)
            elif inline:
                spans = (span.strip().removeprefix("$ ") for span in re.findall(r"`([^`]+)`", line))
                parsed = (
                    self._parser.parse(mark_placeholders(s), index + 1) for s in spans if _START.match(s)
                )
                yield from filter(None, parsed)
            elif re.search(r"vllm serve \S+/\S+ +-", line[:1000]) and not line.lstrip().startswith("#"):
                self._draft.note(f"line {index + 1} mentions `vllm serve`, but was not read as a command")
            elif exported := re.search(r"`export ([A-Z_][A-Z0-9_]*)=", line[:1000]):
                self._draft.note(f"line {index + 1} sets {exported[1]} within a sentence, and is left out")
            index = end

    def _note_stranded_flag(self, start: int, end: int) -> None:
        after = next((at for at, line in enumerate(self._lines[end : end + 3], end) if line.strip()), None)
        if after and _FLAG_LINE.match(self._lines[after]) and LAUNCH.search(" ".join(self._lines[start:end])):
            self._draft.note(
                f"the flags from line {after + 1} on are left out: a blank line ends the command"
            )

    def _statement_at(self, index: int) -> tuple[Statement | None, int]:
        """The statement that starts on a line, if any, and the index to go on from."""
        line = self._lines[index].strip()
        first = _PROMPT.sub("", line, count=1)
        prompted = first != line
        if (label := _LABEL.match(first)) and LAUNCH.search(first):
            first = first[label.end() :]
        if not _START.match(first[:400]):
            return None, index + 1
        text, end = self._continued(first, index + 1, prompted)
        launches = bool(LAUNCH.search(text))
        if launches and " -" in text and len(text) <= MAX_STATEMENT_BYTES:
            # A command that is part of a sentence takes its full stop along.
            text = re.sub(r"(?<=\w)\.$", "", with_json_quoted(text))
        while not (statement := self._parser.parse(mark_placeholders(text), index + 1)):
            if _CONTRACTION.search(first) or not (launches or _MAY_SPAN_LINES.search(first[:400])):
                return None, index + 1
            if end == len(self._lines) or end - index > MAX_STATEMENT_LINES or _FENCE.match(self._lines[end]):
                if launches:
                    why = "the command is not valid shell; is a quote left open?"
                    self.refusals.append(self._draft.error(why, index + 1))
                elif not re.match(r"[a-z_]+=", first):  # which is more often Python
                    self._draft.note(f"line {index + 1} is left out: it is not valid shell")
                return None, index + 1
            more, end = self._continued(self._line(end, prompted), end + 1, prompted)
            text += "\n" + more
        return statement, end

    def _continued(self, text: str, index: int, prompted: bool) -> tuple[str, int]:
        """Joins lines as their author meant, also where a shell would stop at a comment or a stray space."""
        parts = [text]
        while len(parts[-1]) <= MAX_STATEMENT_BYTES:  # the parser refuses a longer one
            parts[-1], continues = _CONTINUED.subn("", re.sub(r"`#[^`]*`", "", parts[-1]))
            ahead = index
            while continues and ahead < len(self._lines) and self._line(ahead, prompted).strip()[:1] in "#":
                ahead += 1
            if ahead == len(self._lines) or _FENCE.match(self._lines[ahead]):
                break
            line = self._line(ahead, prompted)
            after_gap = any(not self._lines[each].strip() for each in range(index, ahead))
            if continues and after_gap and not (_FLAG_LINE.match(line) or _START.match(line.strip()[:400])):
                break
            if continues and _starts_another(parts, line):
                break
            if not continues:
                if not (_FLAG_LINE.match(line) and LAUNCH.search(" ".join(parts[:50]))):
                    break
                self._draft.note("a line that starts with a flag is read as going on from the one before")
                parts[-1] = re.sub(r"\s#[^'\"]*$", "", parts[-1])
            parts.append(line)
            index = ahead + 1
        return " ".join(parts), index

    def _line(self, index: int, prompted: bool) -> str:
        return re.sub(r"^\s*(> ?)+", "", self._lines[index]) if prompted else self._lines[index]


def _starts_another(parts: list[str], line: str) -> bool:
    """Whether a backslash was left after a command's last flag, and the next command follows."""
    if not re.match(r"\s*(\$ )?(vllm (serve|bench)|python[\d.]* |curl |lm[_-]eval )", line):
        return False
    before = " ".join(parts).rstrip()
    is_open = before.endswith(("&", ";", "|")) or before.count('"') % 2 or before.count("'") % 2
    return not is_open and bool(re.search(r"\bvllm\s+(serve|bench)\b|api_server", before))


def _without_fence(line: str) -> str:
    """A fence may close on the command's own line."""
    return line if _FENCE.match(line) else line.rstrip().removesuffix("```")


class _Html(HTMLParser):
    _MARKS = {"pre": "\n```\n", "br": "\n", **dict.fromkeys(("p", "div", "li", "tr", "h1", "h2", "h3"), "\n")}

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._within: set[str] = set()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._within.add(tag)
        self._mark(tag)

    def handle_endtag(self, tag: str) -> None:
        self._within.discard(tag)
        if tag != "br":
            self._mark(tag)

    def handle_data(self, data: str) -> None:
        if not self._within & {"script", "style"}:
            self.parts.append(data)

    def _mark(self, tag: str) -> None:
        self.parts.append("`" if tag == "code" and "pre" not in self._within else self._MARKS.get(tag, ""))


def _text_of_html(text: str, draft: Draft) -> str:
    page = _Html()
    try:
        page.feed(text)
        page.close()
    except AssertionError:  # how html.parser refuses a malformed declaration
        raise draft.error("not valid HTML; paste the command itself") from None
    return "".join(page.parts)
