"""Lists the plans that the default policy could choose for a job, each with its cost by the terms in costs.py."""

from typing import NamedTuple

from router.scheduling.jobs.job import Job, Wait
from router.scheduling.policies.costs import HOME_TERMS, PREFILL_TERMS, CostTerm, WorkerEstimate
from router.scheduling.state.worker import Worker
from router.scheduling.view import View, hands_off_through_pool


class Candidate(NamedTuple):
    """A possible plan, with its cost."""

    cost_s: float
    home: WorkerEstimate
    prefiller: WorkerEstimate  # the same as `home`, unless the plan is a handoff
    move_s: float = 0.0  # the time to move the KV between them

    @property
    def prefill_worker(self) -> Worker | None:
        """The worker that prefills for the home, or None if the plan is no handoff."""
        return None if self.prefiller is self.home else self.prefiller.worker

    def terms(self) -> dict[str, float]:
        """Return the parts of its cost, by name."""
        tuning = self.home.view.tuning
        prefill_terms = {name: term(self.prefiller, tuning) for name, term in PREFILL_TERMS.items()}
        home_terms = {name: term(self.home, tuning) for name, term in HOME_TERMS.items()}
        return prefill_terms | home_terms | {"move_s": self.move_s}


def candidate_plans(job: Job, view: View) -> list[Candidate]:
    """Return a plan with no handoff for each home and, if the job is heavy, the cheapest handoff to each."""
    home_workers = _possible_homes(job, view)
    all_workers = dict.fromkeys([*home_workers, *view.aggregators])
    estimates = {worker: WorkerEstimate(job, view, worker) for worker in all_workers}
    homes = [estimates[worker] for worker in home_workers]

    starts_a_conversation = job.first_turn and job.request.opens_conversation is not False
    has_waited_for_its_prefix = job.waits.reason is Wait.PREFIX
    if starts_a_conversation and not has_waited_for_its_prefix:
        _discount_shared_prefix(homes, view)

    prefill_costs = {estimate: _total(PREFILL_TERMS, estimate) for estimate in estimates.values()}
    home_costs = {home: _total(HOME_TERMS, home) for home in homes}
    candidates = [Candidate(prefill_costs[home] + home_costs[home], home=home, prefiller=home) for home in homes]
    if job.may_hand_off and _is_heavy_everywhere(job, view, homes):
        candidates += _cheapest_handoffs(view, prefill_costs, home_costs)
    return candidates


def _possible_homes(job: Job, view: View) -> list[Worker]:
    """Return the combined workers. An aggregator joins them once none is idle, or if it already has the session."""
    homes = view.rotated()
    if view.aggregator_homes and not any(home.is_idle(view.now) for home in homes):
        return [*homes, *view.aggregator_homes]
    if own_home := view.home_of(job, view.aggregator_homes):
        return [*homes, own_home]
    return homes


def _total(terms: dict[str, CostTerm], estimate: WorkerEstimate) -> float:
    tuning = estimate.view.tuning
    return sum([term(estimate, tuning) for term in terms.values()])


def _discount_shared_prefix(homes: list[WorkerEstimate], view: View) -> None:
    """Make it cheaper to copy a shared prefix to another home, the more crowded the homes that have it are.

    Otherwise one system prompt would draw every session to one worker, since each would have to pay for the whole copy.
    """
    prefix_tokens = max([home.cached_tokens for home in homes])
    if not prefix_tokens:
        return
    sessions_with_prefix = min([home.sessions for home in homes if home.cached_tokens == prefix_tokens])
    for home in homes:
        own_tokens = home.tokens - home.new_tokens
        crowding = (1 + sessions_with_prefix) / (1 + home.sessions)
        if own_tokens < prefix_tokens and crowding > 1:
            copy_s = min(home.prefill_s, view.cost.prefill_s(prefix_tokens - own_tokens, own_tokens))
            home.prefix_discount_s = copy_s * (1 - 1 / crowding**view.tuning.crowding_power)


def _is_heavy_everywhere(job: Job, view: View, homes: list[WorkerEstimate]) -> bool:
    """Return whether the job has `heavy_threshold` new tokens on every home.

    With a pool, it is enough that it takes as long as that many would. A few new tokens after a long context can.
    """
    new_tokens = min([home.new_tokens for home in homes])
    if not view.has_pool():
        return new_tokens >= view.settings.heavy_threshold
    prefill_s = view.cost.prefill_s(new_tokens, job.request.tokens - new_tokens)
    return prefill_s >= view.cost.prefill_s(view.settings.heavy_threshold, 0)


def _cheapest_handoffs(
    view: View, prefill_costs: dict[WorkerEstimate, float], home_costs: dict[WorkerEstimate, float]
) -> list[Candidate]:
    """Return, for each home that can take a handoff, the one from the cheapest worker that can prefill for it."""
    prefillers = [
        estimate for estimate in prefill_costs if estimate.worker in view.aggregators or estimate.worker.kv_pool
    ]
    prefillers.sort(key=prefill_costs.__getitem__)
    handoffs = []
    for home, home_cost_s in home_costs.items():
        for prefiller in prefillers:
            if _may_prefill_for(view, prefiller.worker, home.worker):
                move_s = _move_s(view, prefiller.worker, home)
                handoffs.append(Candidate(prefill_costs[prefiller] + home_cost_s + move_s, home, prefiller, move_s))
                break
    return handoffs


def _may_prefill_for(view: View, prefill_worker: Worker, home: Worker) -> bool:
    """Return whether this policy allows a handoff. A direct transfer leaves a node only if that node has no home."""
    if home.aggregator or not view.can_hand_off(prefill_worker, home):
        return False
    if hands_off_through_pool(prefill_worker, home, view.settings) or not prefill_worker.is_on_other_node(home):
        return True
    return all(other.node != prefill_worker.node for other in view.homes)


def _move_s(view: View, prefill_worker: Worker, home: WorkerEstimate) -> float:
    """Return the time to get the new KV to the home, through a pool or by a direct transfer."""
    pool = home.worker.kv_pool
    if pool and hands_off_through_pool(prefill_worker, home.worker, view.settings):
        return pool.write_s + pool.load_s(home.new_tokens) + home.load_s
    return view.cost.transfer_s(home.new_tokens, prefill_worker.is_on_other_node(home.worker))
