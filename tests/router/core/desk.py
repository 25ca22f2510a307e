"""A scheduler with workers that are up, and prompts of 10-token blocks that are small enough to check by hand."""

from router.core.policies import POLICIES
from router.core.request import Request, Usage
from router.core.retry import Cause, Failure
from router.core.scheduler import Scheduler
from router.core.settings import SchedulerSettings
from router.core.worker import Observation
from router.profiles import load_profile
from tests.accounts import check_fleet

PROFILE = load_profile()


def prompt(story, blocks, name=None, block_size=10, model="m", **fields):
    """Prompts of one story extend each other."""
    hashes = [story * 10_000 + place for place in range(blocks)]
    return Request(model, hashes, blocks * block_size + 1, blocks + 1 / block_size, session_name=name, **fields)


def scheduler(policy="sticky", homes="ab", aggregators="", kv_tokens=1000, **settings):
    settings = SchedulerSettings(**{"block_size": 10, "heavy_threshold": 100, **settings})
    made = Scheduler(settings, PROFILE, POLICIES.get(policy, policy))
    for name in aggregators + homes:
        join(made, name, name in aggregators, kv_tokens=kv_tokens)
    return made


def join(made, name, aggregator=False, models="m", node=None, **seen):
    worker = made.add_worker(name, aggregator, node)
    made.observed(worker, Observation(frozenset(models), **seen))
    made.set_up(worker, True)
    return worker


def fail(made, job, now=0.0, cause=Cause.STATUS, status=500):
    return made.failed(job, Failure(cause, status), 3, now)


def where(job):
    return job.plan.home.id, job.plan.aggregator and job.plan.aggregator.id, job.plan.reason


def served(made, request, now=0.0, cached=None):
    job = made.arrive(request, now)
    if job.plan.aggregator:
        made.prefilled(job, now)
        made.written(job, now)
    made.first_token(job, now)
    made.finish(job, now, Usage(request.tokens, 5, cached))
    check_fleet(made.fleet)
    return job
