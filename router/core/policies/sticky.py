"""A session's home; a new session goes to the worker with the fewest active requests."""

from router.core.job import Job, Plan
from router.core.view import View


def sticky(job: Job, view: View) -> Plan:
    return view.plan(job, view.home_of(job) or min(view.rotated(), key=lambda worker: worker.active))
