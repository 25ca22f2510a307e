"""The plain rule: home is a stable hash of the session, and a heavy first turn is prefilled on an aggregator."""

from router.core.job import Job, Plan
from router.core.rendezvous import rendezvous
from router.core.view import View


def threshold(job: Job, view: View) -> Plan:
    homes = {worker.id: worker for worker in view.homes}
    home = view.home_of(job) or homes[rendezvous(job.session.key, homes)]
    aggregators = view.aggregators_for(home) if job.first_turn and view.is_heavy(job, home) else []
    aggregator = min(aggregators, key=lambda worker: worker.backlog_tokens + view.new_tokens(job, worker), default=None)
    return view.plan(job, home, aggregator)
