"""Decides whether Claude Code would work through the router, from the config and the checks of messages.py.

A name that starts with `claude`, as an alias or as a served model, says that the fleet is meant for Claude Code.
Whatever would then give it an error is a failure. With no such name the fleet may be meant for other clients, so those
are only warnings. Either way, Claude Code is "ok" only if its model names resolve and their workers serve its turns.
"""

from fnmatch import fnmatchcase

from router.check.findings import CheckResult, CheckVerdict, Finding
from router.check.messages import MESSAGES_CHECKS, TURN_CHECK
from router.check.target import CheckTarget
from router.config import Config

CHECK = "Claude Code"
_FAMILIES = ("opus", "sonnet", "haiku")  # it asks for a model of each
_NAME_FORMS = ("claude-{}-4-5", "claude-{}-4-5-20251001", "claude-{}-5")  # the names change with its releases

Models = dict[str, str]
"""For each name or pattern that the router takes, the model that it means."""


def is_meant_for_claude_code(target: CheckTarget) -> bool:
    """Return whether a name that starts with `claude` leads to this worker."""
    models = _models_by_name(target.config, [target])
    return any(_is_claudes(name) and model in target.identity.models for name, model in models.items())


def check_claude_code(config: Config, targets: list[CheckTarget], findings: list[Finding]) -> list[Finding]:
    """Return one finding about Claude Code, or none for a fleet that is not meant for it and has no Messages API."""
    models = _models_by_name(config, targets)
    is_meant = any(map(_is_claudes, models))
    has_messages = any(
        finding.check == TURN_CHECK and finding.result is not CheckResult.SKIPPED for finding in findings
    )
    if not targets or not (is_meant or has_messages):
        return []
    advice = f'To serve Claude Code, add to the config: model_aliases: {{"claude-*": {targets[-1].model}}}'
    verdict = _judge_names(models, is_meant, advice) or _judge_workers(models, targets, findings)
    return [verdict.about(CHECK, "model_aliases")]


def _judge_names(models: Models, is_meant: bool, advice: str) -> CheckVerdict | None:
    """Return what is wrong with the names that the router takes, or None if all of Claude Code's resolve."""
    unresolved = [name for name in _asked_names() if not _resolve(name, models)]
    if not unresolved:
        return None
    if not is_meant:
        return CheckVerdict(CheckResult.WARNING, f"it would get 404 for models such as {unresolved[0]}", advice)
    for family in _FAMILIES:
        has_own_name = any(_is_claudes(name) and family in name for name in models)
        if not has_own_name and not _resolve(_NAME_FORMS[0].format(family), models):
            return CheckVerdict(CheckResult.FAILED, f"it would get 404 for every claude-{family} model", advice)
    detail = f"a release of it that asks for another name would get 404, as for {unresolved[0]}"
    return CheckVerdict(CheckResult.WARNING, detail, advice)


def _judge_workers(models: Models, targets: list[CheckTarget], findings: list[Finding]) -> CheckVerdict:
    """Return whether every worker that Claude Code's requests can reach has served its turns."""
    not_shown = CheckVerdict(CheckResult.SKIPPED, "its model names resolve, but not every worker served its turns")
    for model in {_resolve(name, models) for name in _asked_names()}:
        workers = {target.id for target in targets if model in target.identity.models}
        own = [finding for finding in findings if finding.subject in workers and finding.check in MESSAGES_CHECKS]
        tried = {finding.subject for finding in own}
        if not workers or tried != workers or any(finding.result is not CheckResult.OK for finding in own):
            return not_shown
    return CheckVerdict(CheckResult.OK, "its model names resolve, and their workers serve its turns")


def _models_by_name(config: Config, targets: list[CheckTarget]) -> Models:
    served = {model: model for target in targets for model in target.identity.models}
    return served | config.model_aliases


def _is_claudes(name: str) -> bool:
    return name.startswith("claude")


def _asked_names() -> list[str]:
    return [form.format(family) for form in _NAME_FORMS for family in _FAMILIES]


def _resolve(asked: str, models: Models) -> str | None:
    """Return the model that a name means. As in the router, the name itself comes first, then the longest pattern."""
    if asked in models:
        return models[asked]
    patterns = [name for name in models if "*" in name and fnmatchcase(asked, name)]
    return models[max(patterns, key=len)] if patterns else None
