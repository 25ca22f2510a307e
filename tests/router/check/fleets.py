"""Runs `router check` on a simulated fleet."""

from loadgen.fleet import SimulatedFleet
from router import Config
from router.check import check_fleet


def simulated_fleet(workers=3, **settings):
    return SimulatedFleet(workers, speed=1000, lease_s=1e6, **settings)


async def run_check(fleet, aggregators=1, **config):
    """Return the report on a fleet whose first workers are the aggregators."""
    endpoints = [{"url": worker.url, "bootstrap_url": worker.bootstrap_url} for worker in fleet.workers]
    last = fleet.workers[-1].settings
    if last.engine != "plain":  # which has no Messages API
        config.setdefault("model_aliases", {"claude-*": last.model})
    return await check_fleet(Config(aggregators=endpoints[:aggregators], workers=endpoints[aggregators:], **config))


def with_result(report, result):
    return [finding for finding in report.findings if finding.result == result]


def of_check(report, check):
    return [finding for finding in report.findings if finding.check == check]
