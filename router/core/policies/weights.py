"""The numbers of the `aggregate` policy. docs/routing.md gives the reason for each, and what it earns."""

from dataclasses import dataclass

from router.core.view import View


@dataclass(frozen=True, slots=True)
class Weights:
    work: float = 6  # for each second of GPU time
    stall: float = 1.5  # for each second that a running reply stands still
    returning: float = 0.1  # of that, for an idle session that is due back on a worker with a host tier
    safe_fill: float = 0.6  # of a worker's KV, past which live sessions are evicted
    eviction: float = 18  # for each second of prefill, times the square of the fill past that
    packing: float = 2  # for decoding alone on a busy fleet
    late_s: float = 10  # for a late first token
    cold_share: float = 0.25  # of a prompt that must be new on every worker before it can be held
    next_up_s: float = 0.25  # the most backlog that cold work is sent behind
    on_time_s: float = 8  # the harm that cold work may do to be on time
    ageing: float = 0.25  # further harm for each second that it has waited
    brief_s: float = 0.25  # a stall that goes unnoticed, and the head start of a new reply
    grace: float = 0.5  # that head start before a warm turn, as a share of its prefill
    crowd: float = 4  # sessions that a shared prefix may pull to one worker before it is copied
    follow: float = 2  # seconds to wait for a prefix in flight, for each second of prefill that it saves

    company: float = 1  # that an idle session which is due back gives to a reply, against a running one
    slow_turns: float = 3  # for which a session would put up with a worker that decodes more slowly than another
    # These act only with a pool.
    load: float = 0  # for each second of loading
    batching: float = 0  # for each second that its reply, and the others' slower steps, add
    backed_up: float = 0  # more `packing`, for each request that is held
    pace: float = 0  # for each running reply that its prefill would make too slow
    full: float = 0  # mean replies to wait for, on a worker whose GPU memory is taken
    reloading: float = 0  # for each second that a slow pool adds to a load, times the GPU's fill past `safe_fill`


WEIGHTS = Weights()
POOLED = Weights(
    stall=1,
    packing=4,
    on_time_s=5,
    ageing=0.4,
    company=0.5,
    load=3,
    batching=0.4,
    backed_up=1,
    pace=3,
    full=1.5,
    reloading=2,
)


def weights_for(view: View) -> Weights:
    return POOLED if view.has_pool() else WEIGHTS
