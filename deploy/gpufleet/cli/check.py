"""The command that judges one endpoint."""

import re
from typing import Annotated

import typer
from rich.text import Text

from gpufleet.cli.common import Format, Offline, Output
from gpufleet.cli.console import out, print_json
from gpufleet.model.errors import ExitCode

_LONGEST_SECONDS = 7 * 86400


def duration(text: str) -> float:
    """A flag's value in seconds."""
    from gpufleet.spec.units import seconds

    spelled = re.sub(r"^([\d.]+)$", r"\1s", str(text))
    if not re.fullmatch(r"(\d*\.?\d+(ms|s|m|h|d))+", spelled) or not 0 < seconds(spelled) <= _LONGEST_SECONDS:
        raise typer.BadParameter("expected a duration above zero and up to 7d, such as 30, 90s or 5m")
    return seconds(spelled)


Insecure = Annotated[bool, typer.Option("--insecure", help="Do not verify TLS certificates.")]


def check(
    url: Annotated[str, typer.Argument(metavar="URL", help="Any vLLM server, such as http://n1:8000.")],
    model: Annotated[str | None, typer.Option(help="The model that it must serve.")] = None,
    timeout: Annotated[
        float, typer.Option(parser=duration, metavar="DURATION", help="The longest that this may take.")
    ] = 30,
    insecure: Insecure = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Tell whether a server really generates. Exits with 1 unless it is ready.

    The API key is read from $VLLM_API_KEY, or else $OPENAI_API_KEY.

    Example: gpufleet check http://n1:8000 --model Qwen/Qwen3-32B
    """
    from gpufleet.health.address import default_key, root_url
    from gpufleet.host.probe import probe

    state, reason = probe(root_url(url, "URL"), model, default_key(), timeout, verify=not insecure)
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        reason += "; name the authority's certificate in $SSL_CERT_FILE, or pass --insecure"
    elif reason.endswith("API key"):
        reason += "; set $VLLM_API_KEY"
    if output is Format.JSON:
        print_json({"state": state, "reason": reason})
    else:
        out.print(Text.assemble((state, "green" if state == "ready" else "red"), f": {reason}"))
    if state != "ready":
        raise typer.Exit(ExitCode.FAILED)
