"""The numbers of the `aggregate` policy, chosen in the simulator on other seeds than the published ones."""

from dataclasses import dataclass

from router.core.view import View


@dataclass(frozen=True, slots=True)
class Weights:
    # For each second of GPU time. A busy fleet lacks it and others wait for it, so sessions stay with their cache.
    work: float = 6
    # For each second that a running reply stands still. It loses the whole prefill, and may miss its pace too.
    stall: float = 1.5
    # Of that, for an idle session on a worker with a host tier. It is stalled only if it is back in time, and in part.
    returning: float = 0.1
    # Of a worker's KV. Sessions grow, and an engine keeps dead ones too, so live ones are evicted well before 1.
    safe_fill: float = 0.6
    # For each second of prefill, times the square of the fill past that. What it evicts must be computed again.
    eviction: float = 18
    # For decoding alone on a busy fleet. A large batch gets far more done, and leaves workers empty for heavy prefills.
    packing: float = 2
    # For a late first token, which counts for about one heavy prefill.
    late_s: float = 10
    # Of a prompt that must be new on every worker before it can be held. Making warm turns wait costs capacity.
    cold_share: float = 0.25
    # The most backlog that cold work is sent behind. This much keeps an engine fed.
    next_up_s: float = 0.25
    # The harm that cold work may do to be on time. A better place takes seconds to come free.
    on_time_s: float = 8
    # Further harm for each second that it has waited, so that nothing starves.
    ageing: float = 0.25
    # A stall that goes unnoticed, and a new reply's head start: a short one ends in it, and a long one gains tokens.
    brief_s: float = 0.25
    # That head start before a warm turn, as a share of its prefill. A longer stall takes more tokens to absorb.
    grace: float = 0.5
    # Sessions that a shared prefix may pull to one worker before it is copied. Else all would gather there.
    crowd: float = 4
    # Seconds to wait for a prefix in flight, for each second of prefill that it saves. Others gain that second too.
    follow: float = 2
    # What an idle session that is due back counts for in `packing`, against a running reply. It will join the batch.
    company: float = 1
    # Turns for which a slower worker's replies are charged, since a session stays where it is put.
    slow_turns: float = 3

    # The rest act only with a pool.

    # For each second of loading. Loads on one worker take turns, and a request holds its GPU memory meanwhile.
    load: float = 0
    # For each second that its reply, and the others' slower steps, add. Long contexts set this limit to packing.
    batching: float = 0
    # More `packing` for each request that is held, since those wait for an empty worker.
    backed_up: float = 0
    # For each running reply that its prefill would make too slow. One that has just begun cannot absorb a stall.
    pace: float = 0
    # Mean replies to wait for where the GPU's memory is taken. No cache keeps a session away from such a worker.
    full: float = 0
    # For each second that a slow pool adds to a load, times the fill past `safe_fill`. It keeps sessions on their GPUs.
    reloading: float = 0


WEIGHTS = Weights()
POOLED = Weights(
    stall=1,
    packing=4,
    on_time_s=5,
    ageing=0.4,
    company=0.5,  # an idle session may come back on another worker
    load=3,
    batching=0.4,
    backed_up=1,
    pace=3,
    full=1.5,
    reloading=2,
)


def weights_for(view: View) -> Weights:
    return POOLED if view.has_pool() else WEIGHTS
