"""Prints the report of `router check` for people."""

from collections import Counter, defaultdict
from typing import NamedTuple

from rich.table import Column, Table
from rich.text import Text

from router.check.findings import CheckReport, CheckResult, Finding, WorkerFacts
from router.console import stdout

_STYLES = {
    CheckResult.OK: "green",
    CheckResult.SKIPPED: "dim",
    CheckResult.WARNING: "yellow",
    CheckResult.FAILED: "bold red",
}


class _RowKey(NamedTuple):
    """What the findings in one row of the table have in common."""

    result: CheckResult
    check: str
    advice: str | None


def show(report: CheckReport) -> None:
    """Print the workers, a table of the findings, and whether the fleet is ready."""
    if report.workers:
        stdout.print(*_describe_workers(report.workers), "", sep="\n")
    rows = _group_into_rows(report.findings)
    stdout.print(_table(rows))
    stdout.print(f"\n{_summary(Counter(key.result for key in rows))}.", style="bold")


def _describe_workers(workers: list[WorkerFacts]) -> list[str]:
    """Return a line for each set of workers that are alike, such as `1 aggregator + 3 combined: vllm 0.32.0, ...`."""
    roles_by_description: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for facts in workers:
        traits = [f"{facts.engine} {facts.version or 'server'}", *facts.models]
        if facts.context:
            traits.append(f"context {facts.context:,}")
        if facts.kv_tokens:
            traits.append(f"KV for {facts.kv_tokens:,} tokens")
        roles_by_description[", ".join(traits)][facts.role] += 1
    lines = []
    for description, roles in roles_by_description.items():
        counts = " + ".join(f"{count} {role}" for role, count in roles.items())
        lines.append(f"{counts}: {description}")
    return lines


def _group_into_rows(findings: list[Finding]) -> dict[_RowKey, list[Finding]]:
    """Return the findings by row. Failures come last, where they are next to the shell's prompt."""
    best_to_worst = list(CheckResult)
    rows = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: best_to_worst.index(finding.result)):
        rows[_RowKey(finding.result, finding.check, finding.advice)].append(finding)
    return rows


def _table(rows: dict[_RowKey, list[Finding]]) -> Table:
    result_column = Column(no_wrap=True)
    check_column = Column(no_wrap=True, style="bold")
    detail_column = Column(overflow="fold")
    table = Table.grid(result_column, check_column, detail_column, padding=(0, 2))
    for (result, check, advice), findings in rows.items():
        details = Text("\n".join(_detail_lines(findings)))
        if advice:
            details.append(f"\n→ {advice}", "cyan")
        table.add_row(Text(result, _STYLES[result]), check, details)
    return table


def _detail_lines(row: list[Finding]) -> list[str]:
    """Return a line for each detail in a row, with its subjects. Several subjects that passed are only counted."""
    subjects_by_detail = defaultdict(list)
    for finding in row:
        subjects_by_detail[finding.detail].append(finding.subject)
    passed = row[0].result is CheckResult.OK
    unit = "pairs" if "→" in row[0].subject else "workers"
    lines = []
    for detail, subjects in subjects_by_detail.items():
        named = f"{len(subjects)} {unit}" if passed and len(subjects) > 1 else ", ".join(subjects)
        lines.append(f"{named}: {detail}")
    return lines


def _summary(rows_by_result: Counter[CheckResult]) -> str:
    failures = rows_by_result[CheckResult.FAILED]
    warnings = rows_by_result[CheckResult.WARNING]
    summary = f"Not ready: {failures} to fix" if failures else "Ready"
    if warnings:
        summary += f", with {warnings} {'warning' if warnings == 1 else 'warnings'}"
    return summary
