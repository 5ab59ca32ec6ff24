"""Carries out `gpufleet bench`: finds what to test, runs the load, and reports."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpufleet.cli import bench_flags, bench_url, common
from gpufleet.cli.bench_files import ResultFiles, check_writable, write_metrics
from gpufleet.cli.bench_progress import BenchProgress
from gpufleet.cli.bench_table import table
from gpufleet.cli.console import err, notice, print_json
from gpufleet.health.address import root_url
from gpufleet.load.exposition import exposition, push
from gpufleet.load.result import Result
from gpufleet.load.runner import Subject, run_load_test
from gpufleet.load.summary import summarise
from gpufleet.model.errors import ExitCode, InputError
from gpufleet.spec.loadtest import LoadTest

_URL_FLAGS = (
    "endpoint",
    "model",
    "served_model_name",
    "header",
    "insecure",
    "gpus",
    "ready_check_timeout_sec",
)


def run(arguments: Sequence[str]) -> ExitCode:
    flags = bench_flags.parse(arguments)
    _check(flags)
    files = ResultFiles(flags)
    with contextlib.ExitStack() as stack:
        test, subject, labels = _choose(flags, stack)
        progress = BenchProgress(enabled=not flags.disable_tqdm)
        stack.callback(progress.clear)
        results, summaries = [], []
        try:
            for result in run_load_test(test, subject, progress, detailed=flags.save_detailed):
                progress.clear()
                results.append(result)
                summaries.append(_report(result, flags, labels, files))
        finally:  # the runs that finished are reported, whatever stopped a later one
            if results and flags.output == "json":
                print_json(summaries if isinstance(test.concurrency, tuple) else summaries[0])
            if results and flags.metrics_file == "-":
                print(exposition(results, labels), end="")
            elif results and flags.metrics_file:
                write_metrics(Path(flags.metrics_file), exposition(results, labels))
            if results and flags.pushgateway:
                push(flags.pushgateway, results, labels)
    if results[-1].interrupted:
        return ExitCode.INTERRUPTED
    bad = any(one.failures or one.invalid_reasons or one.missed_objectives for one in results)
    return ExitCode.FAILED if bad else ExitCode.DONE


def _check(flags: argparse.Namespace) -> None:
    """Moves a URL out of the paths, and refuses flags that would do nothing."""
    urls = [path for path in flags.paths if "://" in path] + [flags.base_url] * bool(flags.base_url)
    if len(urls) > 1:
        raise InputError("give one URL; to test several servers at once, name their deployment")
    flags.paths = [path for path in flags.paths if path not in urls]
    flags.base_url = urls[0] if urls else None
    flags.by_url = bool(urls or flags.host or flags.port or not flags.paths)
    if flags.by_url and (flags.deployment or flags.pool or flags.job):
        raise InputError("--name, --pool and --job are for a deployment: give its documents, and no URL")
    if flags.load_test and not flags.paths:
        raise InputError("--load-test needs the file that holds the LoadTest")
    if not flags.by_url and (given := [name for name in _URL_FLAGS if getattr(flags, name)]):
        raise InputError(f"--{given[0].replace('_', '-')} is for a URL; a deployment says this itself")
    if flags.metrics_file == "-" and flags.output == "json":
        raise InputError(
            "-o json and --metrics-file - both want standard output; name a file for the metrics"
        )
    if flags.metrics_file not in (None, "-"):
        check_writable(Path(flags.metrics_file))
    if flags.pushgateway is not None:
        flags.pushgateway = root_url(flags.pushgateway, "--pushgateway")
    for name in filter(vars(flags).get, bench_flags.TOKENIZER_FLAGS):
        notice("note", f"--{name.replace('_', '-')} has no effect: the server's tokenizer is used", "yellow")


def _choose(
    flags: argparse.Namespace, stack: contextlib.ExitStack
) -> tuple[LoadTest, Subject, dict[str, str]]:
    """The test, its subject, and the labels that name the two."""
    output_len = 256 if flags.dataset == "custom" else None
    test = LoadTest(name="flags", num_prompts=None if flags.duration else 1000, output_len=output_len)
    if flags.paths:
        # Imported here, so that a test of a URL does not load the schemas and the pools' drivers.
        from gpufleet.cli import bench_deployment

        fleet = common.load(flags.paths)
        if not flags.by_url:
            return stack.enter_context(bench_deployment.connect(fleet, flags))
        test = bench_deployment.chosen_test(fleet, flags) or test
    test, server = bench_flags.apply_to(test, flags), bench_url.server_of(flags)
    bench_url.wait_until_ready(server, flags.ready_check_timeout_sec or 0)
    return test, Subject(servers=[server], gpus=flags.gpus), {"load_test": test.name} if flags.paths else {}


def _report(
    result: Result, flags: argparse.Namespace, labels: dict[str, str], files: ResultFiles
) -> dict[str, Any]:
    metrics = flags.percentile_metrics or ["ttft", "tpot", "itl", *["e2el"] * bool(flags.paths)]
    summary = {**summarise(result, metrics), **labels, "label": flags.label}
    if flags.model:
        summary["model_id"] = summary["tokenizer_id"] = flags.model
    summary = {**summary, **{key: value for key, value in flags.metadata or [] if key not in summary}}
    if flags.output != "json":
        print(
            table(summary, result.percentiles),
            file=sys.stderr if flags.metrics_file == "-" else None,
            flush=True,
        )
    for label, style, lines in (
        ("note", "yellow", result.notes),
        ("failures", "red", result.failure_examples[:10]),
        ("SLO missed", "red", result.missed_objectives),
        ("invalid result", "red", result.invalid_reasons),
    ):
        for line in lines:
            notice(label, line, style)
    if path := files.save(summary):
        err.print(f"Saved {path}")
    return summary
