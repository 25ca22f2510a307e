"""The tables of `loadgen calibrate`."""

from loadgen.report.text import Grid, number, percent, say, seconds, whole
from loadgen.studies.calibrate import Calibration
from router.console import stdout


def print_calibration(calibration: Calibration) -> None:
    rows = [
        [name, whole(p.batch), whole(p.tokens), seconds(p.measured_s), seconds(p.fitted_s), f"{p.error:+.1%}"]
        for name, fit in calibration.fits.items()
        for p in fit.points
    ]
    stdout.print(Grid(["Probe", "Batch", "Tokens", "Measured", "Fitted", "Error"], rows))
    for name, fit in calibration.fits.items():
        say(f"The {name} fit's error: mean {percent(fit.mean_error)}, worst {percent(fit.worst_error)}.")
    values = calibration.profile.model_dump()
    rows = [
        [name, number(values[name], "{:,}" if isinstance(values[name], int) else "{:.4g}"), origin]
        for name, origin in calibration.origins.items()
    ]
    stdout.print(Grid(["Constant", "Value", "Origin"], rows))
    say("Reported values are the engine's own. Kept ones were not measured, and come from --profile.")
    say(*(f"Warning: {warning}" for warning in calibration.warnings))
    if calibration.transfer_error:
        say(f"Transfer was not measured: {calibration.transfer_error}")
