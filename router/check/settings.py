"""Checks that the config suits the workers that answered. Nothing is sent."""

from collections.abc import Iterator

from router.check.findings import CheckResult, Finding
from router.check.target import CheckTarget
from router.config import Config
from router.inputs import suggest_name

CHECK = "config"


def check_settings(config: Config, targets: list[CheckTarget]) -> list[Finding]:
    """Return a finding for each setting that does not suit the fleet, or a single one to say that all do."""
    faults = list(_unknown_models(config, targets))
    if not config.workers:
        advice = "Name the workers to check with --worker and --aggregator."
        faults.append(Finding(CHECK, "workers", CheckResult.FAILED, "it lists no combined worker", advice))
    faults += _idle_aggregators(config, targets)
    detail = "valid, and they suit the fleet" if targets else "valid"
    return faults or [Finding(CHECK, "settings", CheckResult.OK, detail)]


def _unknown_models(config: Config, targets: list[CheckTarget]) -> Iterator[Finding]:
    """Yield a failure for each setting that names a model which no combined worker serves."""
    served = {model for target in targets if not target.is_aggregator for model in target.identity.models}
    if not served:
        return  # no combined worker answered, which is reported already
    models_by_setting = {f"model_aliases.{alias}": model for alias, model in config.model_aliases.items()}
    if config.default_model and config.default_model not in config.model_aliases:
        models_by_setting["default_model"] = config.default_model
    for setting, model in models_by_setting.items():
        if model not in served:
            detail = f"no combined worker serves {model!r}; {suggest_name(model, served)}"
            yield Finding(CHECK, setting, CheckResult.FAILED, detail, "Name a model that the workers list.")


def _idle_aggregators(config: Config, targets: list[CheckTarget]) -> Iterator[Finding]:
    """Yield a warning for each setting under which the aggregators would never get a request."""
    if config.aggregators and config.policy in ("sticky", "round-robin"):
        detail = f"{config.policy} never uses an aggregator"
        advice = "Use aggregate, or list every worker as combined."
        yield Finding(CHECK, "policy", CheckResult.WARNING, detail, advice)
    longest_context = max((target.identity.context or 0 for target in targets if target.is_aggregator), default=0)
    if longest_context and config.heavy_threshold >= longest_context:
        detail = f"no prompt can have {config.heavy_threshold:,} new tokens in a context of {longest_context:,}"
        yield Finding(CHECK, "heavy_threshold", CheckResult.WARNING, detail, "Lower it, or the aggregators stay idle.")
