"""Summarises a finished benchmark, and prints the result as a table with charts or as CSV."""

import csv
import io
import platform
import statistics
import sys
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import click

from omlx.cli.benchmark.plan import BATCH, COUNTS, BenchmarkPlan, Measurement
from omlx.cli.benchmark.target import DECODING
from omlx.cli.output import print_facts, print_table, write
from omlx.cli.setup_checks import output_of
from omlx.core.devices import host
from omlx.core.units import format_size
from omlx.tui import formatting

_METRICS = _TTFT, _PREFILL, _DECODE = "time_to_first_token", "prefill_tokens_per_second", "decode_tokens_per_second"
_THERMAL_LEVELS = {"0": "nominal", "1": "moderate", "2": "heavy", "3": "trapping", "4": "sleeping"}
_BAR_WIDTH = 32


def thermal_pressure() -> str | None:
    if platform.system() != "Darwin":
        return None
    return _THERMAL_LEVELS.get(output_of("notifyutil", "-g", "com.apple.system.thermalpressurelevel")[-1:])


def build_result(plan: BenchmarkPlan, servers: list[dict[str, Any]], thermal_before: str | None) -> dict[str, Any]:
    stages = list(dict.fromkeys((row.test, row.size) for row in plan.rows.values()))
    keys = [(target.name, *stage) for stage in stages for target in plan.targets]
    first = plan.targets[0].name
    return {
        "format_version": 1,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{platform.platform()}, {format_size(host.total_memory())}",
        "versions": {name: metadata.version(name) for name in ("omlx", "mlx", "mlx-lm")}
        | {"python": platform.python_version()},
        "thermal_pressure": thermal_before and {"before": thermal_before, "after": thermal_pressure()},
        "route": "POST /v1/chat/completions, streamed",
        "runs": plan.num_runs,
        "max_tokens": plan.max_tokens,
        "servers": servers,
        "rows": [_summary(plan.rows[key], plan.rows.get((first, *key[1:]))) for key in keys if key in plan.rows],
        "notes": plan.notes,
    }


def _summary(row: Measurement, baseline: Measurement | None) -> dict[str, Any]:
    """Summarise one test's runs. `speedup` is the median of the rounds' speed ratios to the `baseline` server."""
    summary: dict[str, Any] = {"server": row.server, "test": row.test, "size": row.size, "peak_memory": row.peak_memory}
    summary["speculated"] = any(run[_DECODE] and run["accepted_tokens"] for run in row.runs)
    for name in (*COUNTS, *_METRICS):
        values = [run[name] for run in row.runs if run[name] is not None]
        if not values or name in COUNTS:
            summary[name] = statistics.median_low(values) if values else None
            continue
        pairs = zip(row.runs, baseline.runs if baseline and baseline is not row else (), strict=False)
        ratios = [(a[name] / b[name]) ** (-1 if name == _TTFT else 1) for a, b in pairs if a[name] and b[name]]
        speedup = statistics.median(ratios) if ratios else None
        summary[name] = {
            "median": statistics.median(values),
            "min": min(values),
            "max": max(values),
            "speedup": speedup,
        }
    return summary | {"runs": row.runs}


def print_csv(result: dict[str, Any]) -> None:
    """Print a CSV row for each test. Each row repeats the conditions, so that several runs can share a sheet."""
    servers = {server["name"]: server for server in result["servers"]}
    shared = {name: result[name] for name in ("date", "machine", "route")}
    shared |= {f"local_{name}": version for name, version in result["versions"].items()}
    shared["thermal_pressure"] = " to ".join(map(str, (result["thermal_pressure"] or {}).values()))
    lines = []
    for row in result["rows"]:
        line = {name: row[name] for name in ("server", "test", "size", *COUNTS, "speculated", "peak_memory")}
        for name in _METRICS:
            line |= {f"{name}_{part}": (row[name] or {}).get(part) for part in ("median", "min", "max", "speedup")}
        server = servers[row["server"]]
        line |= {"runs": len(row["runs"]), **{name: server[name] for name in ("model", "device", *DECODING)}}
        lines.append(line | {"sampling": _format_pairs(server["sampling"]), "cache": server["cache"]} | shared)
    text = io.StringIO()
    csv.writer(text).writerows([lines[0], *([_escape_formula(cell) for cell in line.values()] for line in lines)])
    write(text.getvalue())


def _escape_formula(cell: object) -> object:
    """Stop a spreadsheet from running a cell as a formula. Semicolons are replaced, as some split cells at them."""
    if not isinstance(cell, str):
        return cell
    text = " ".join(cell.replace(";", ",").split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def print_report(result: dict[str, Any]) -> None:
    facts = {"Machine": result["machine"], "Versions": _format_pairs(result["versions"])}
    if result["thermal_pressure"]:
        facts["Thermal"] = "{before}, then {after}".format(**result["thermal_pressure"])
    facts["Route"] = f"{result['route']}, up to {result['max_tokens']} tokens out"
    facts["Figures"] = f"median of {result['runs']} ± half their range"
    if len(result["servers"]) > 1:
        facts["Figures"] += f", and how many times faster than {result['servers'][0]['name']}"
    for server in result["servers"]:
        device = f" on {server['device']}" if server["device"] else ""
        decoding = formatting.decoding(server) if server["omlx"] else "speculation and KV bits unknown"
        about = (f"{server['model']}{device}", _format_pairs(server["sampling"]), decoding, f"cache: {server['cache']}")
        facts[server["name"]] = "; ".join(about)
    if any(row["speculated"] for row in result["rows"]):
        facts["*"] = "sped up by speculation"
    print_facts(facts)
    click.echo()
    _print_rows(result["rows"], name_servers=len(result["servers"]) > 1)


def _print_rows(rows: list[dict[str, Any]], name_servers: bool) -> None:
    def title(row: dict[str, Any]) -> str:
        test = f"batch of {row['size']}" if row["test"] == BATCH else f"{row['size']:,} {row['test']}"
        return (f"{test} @ {row['server']}" if name_servers else test) + (" *" if row["speculated"] else "")

    header = ("TEST", "PROMPT", "CACHED", "FIRST TOKEN", "PREFILL/S", "DECODE/S", "PEAK")
    print_table(header, ([title(row), *_cells(row)] for row in rows), right=header[1:])
    block = "█" if "utf" in sys.stdout.encoding.lower() else "#"
    for heading, name, of_batches in (("WAIT FOR THE FIRST TOKEN", _TTFT, False), ("TOKENS A SECOND", _DECODE, True)):
        if bars := {title(r): r[name]["median"] for r in rows if r[name] and (r["test"] == BATCH) == of_batches}:
            scale = _BAR_WIDTH / max(bars.values())
            lines = [
                (key, _format_number(name, value), block * round(value * scale) or "|") for key, value in bars.items()
            ]
            click.echo()
            print_table((heading, "", " "), lines, right=("",))


def _cells(row: dict[str, Any]) -> list[str]:
    counts = ["-" if row[name] is None else f"{row[name]:,}" for name in COUNTS[:2]]
    peak = format_size(row["peak_memory"]) if row["peak_memory"] else "-"
    return [*counts, *(_format_metric(name, **row[name]) if row[name] else "-" for name in _METRICS), peak]


def _format_metric(name: str, median: float, min: float, max: float, speedup: float | None) -> str:
    spread = f" ±{(max - min) / 2 / median:.0%}" if max > min else ""
    return _format_number(name, median) + spread + (f" {speedup:.2f}x" if speedup else "")


def _format_number(name: str, value: float) -> str:
    if name == _TTFT:
        return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _format_pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())
