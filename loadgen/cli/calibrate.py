"""`loadgen calibrate`: a profile measured on a running worker."""

from dataclasses import replace
from typing import Annotated

import typer

from loadgen.cli.options import ApiKeyOption, ModelOption, SpeedOption, require_positive
from loadgen.cli.profile_output import ProfileOutOption, new_profile_path, print_profile_path
from loadgen.replay.client import Target, find_model
from loadgen.report.studies.calibrate import print_calibration
from loadgen.runs.folder import as_builtins, save_profile
from loadgen.studies.calibrate import ProbeError, TransferSource, calibrate_worker
from router.console import JsonFlag, print_json, run_async, stderr
from router.engines import HANDOFFS, Endpoint
from router.inputs import InputError, suggest_name, validated
from router.profiles import DEFAULT_PROFILE, load_profile

_MIN_TIMEOUT_S = 300  # for one probe
_ASSUMED_KV_SIZE = (
    f"kv_token_bytes cannot be measured, and is that of {DEFAULT_PROFILE}. `loadgen capacity` sizes host memory by it, "
    "so for another model, give its estimate from `loadgen profile` as --profile."
)


def calibrate(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="An idle combined worker, not the router.")],
    aggregator: Annotated[
        str | None, typer.Option(metavar="URL", help="Also time KV transfers from this worker.")
    ] = None,
    handoff: Annotated[str, typer.Option(metavar="|".join(HANDOFFS), help="The KV connector.")] = "nixl",
    bootstrap_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The aggregator's Mooncake bootstrap server; default: port 8998.")
    ] = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", callback=require_positive, help="About how long to take.")
    ] = 60,
    model: ModelOption = None,
    api_key: ApiKeyOption = None,
    profile: Annotated[str, typer.Option(metavar="NAME|FILE", help="Supplies what is not measured.")] = DEFAULT_PROFILE,
    speed: SpeedOption = 1.0,
    out: ProfileOutOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Probe the worker, and save and print the fitted profile. Exit with 1 if a probe failed."""
    sender = _sender(aggregator, bootstrap_url, handoff)
    target = Target(url, model, api_key, timeout_s=max(_MIN_TIMEOUT_S, budget))
    target = replace(target, model=run_async(find_model(target)))
    base_profile = load_profile(profile).model_copy(update={"name": target.model})
    path = new_profile_path(out, "calibrate")
    try:
        calibration = run_async(calibrate_worker(target, sender, base_profile, budget, speed))
    except ProbeError as error:
        stderr.print(f"error: {error}", soft_wrap=True)
        raise typer.Exit(1) from None

    if profile == DEFAULT_PROFILE:
        calibration.warnings.append(_ASSUMED_KV_SIZE)
    save_profile(calibration.profile, path)
    if as_json:
        print_json(as_builtins({**vars(calibration), "file": str(path)}))
    else:
        print_calibration(calibration)
    print_profile_path(path)
    if calibration.transfer_error:
        raise typer.Exit(1)


def _sender(aggregator: str | None, bootstrap_url: str | None, handoff: str) -> TransferSource | None:
    """Return the worker to time KV transfers from, if the user named one."""
    if handoff.lower() not in HANDOFFS:
        raise InputError(f"no handoff {handoff!r}; {suggest_name(handoff, HANDOFFS)}")
    if not aggregator:
        return None
    with validated(Endpoint, "--aggregator"):
        return TransferSource(Endpoint(url=aggregator, bootstrap_url=bootstrap_url), HANDOFFS[handoff.lower()])
