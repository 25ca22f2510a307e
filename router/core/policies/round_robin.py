"""Each combined worker in turn."""

from router.core.job import Job, Plan
from router.core.view import View


def round_robin(job: Job, view: View) -> Plan:
    return view.plan(job, view.rotated()[0])
