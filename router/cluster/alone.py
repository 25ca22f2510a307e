"""How a replica routes while it cannot hear the others."""

from dataclasses import replace

from router.core.job import Job, Plan
from router.core.rendezvous import rendezvous
from router.core.view import Policy, View


def route_alone(policy: Policy, job: Job, view: View) -> Plan | None:
    """A named session stays at the home that all replicas know, or goes to the one that all of them compute."""
    if not job.session.name:
        return policy(job, view)
    homes = {worker.id: worker for worker in view.homes}
    home = view.home_of(job) or homes[rendezvous(job.session.name, homes)]
    if job.request.opening is False:  # it looks cold from here, but the turns that others served have left it warm
        return view.plan(job, home)
    return policy(job, replace(view, homes=[home]))
