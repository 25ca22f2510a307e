"""Fleet states and the choice in each. Every weight decides one of them, so none can be lost unnoticed."""

from dataclasses import fields, replace
from functools import partial

import pytest

from router.core.cost.speed import Slowness, Speed
from router.core.job import Wait
from router.core.policies.aggregate import aggregate
from router.core.policies.weights import POOLED, WEIGHTS, Weights
from tests.router.core.desk import served
from tests.router.core.policies.test_aggregate import decoding, fleet, prompt


def opening(story, shared, own, **fields):
    request = prompt(story, shared + own, opening=True, **fields)
    request.blocks[:shared] = range(shared)
    return request


def state(
    homes="ab",
    cached=(),
    replies=None,
    prefilling=(),
    began_at=-100,
    host_tokens=0,
    held=0,
    pool=None,
    young="",
    slow="",
):
    """`cached` and `prefilling` are prompts on `a`. A count of `replies` is of small ones, and a list gives sizes.

    `pool` is the seconds in which a pool loads a thousand tokens.
    """
    made = fleet(homes, **({"kv_pool": 10**7, "admission": False} if pool else {}))
    for each in made.fleet.kv_pools:
        each.load.rates[1] = pool / 1000
    for worker in made.fleet.workers.values():
        worker.host_index.capacity_tokens = host_tokens
    for name in slow:
        made.fleet.workers[name].speed = Speed(Slowness(1, 3))
    for request in cached:
        served(made, replace(request, pinned_to="a"), now=-5)
    for name, sizes in (replies or {}).items():
        if isinstance(sizes, int):
            decoding(made, name, sizes, began_at)
        for size in sizes if isinstance(sizes, list) else ():
            made.first_token(made.arrive(prompt(size, size, pinned_to=name), began_at), began_at)
    for name in young:
        decoding(made, name, 1, -0.3)
    for request in prefilling:
        made.arrive(replace(request, pinned_to="a"), 0)
    made.policy = lambda job, view: None
    for story in range(held):
        made.arrive(prompt(800 + story, 100), 0)
    return made


IDLE = [opening(story, 1, 4) for story in (2, 3, 4)]

# The weight, the state, the request, how long it has waited, and the choice.
TABLE = [
    ("work", {"cached": [opening(2, 8, 1)], "replies": {"a": 2}}, opening(1, 8, 4), 0, "a"),
    ("stall", {"replies": {"a": 2, "b": 1}}, prompt(1, 19), 0, "b"),
    ("returning", {"cached": IDLE, "host_tokens": 10**6}, opening(1, 1, 60), 0, "b"),
    ("safe_fill", {"homes": "a", "replies": {"a": [140]}}, prompt(1, 19), 0, "a"),
    ("eviction", {"replies": {"a": [250], "b": 2}}, prompt(1, 19), 0, "b"),
    ("packing", {"replies": {"a": 1, "b": 3}}, prompt(1, 2), 0, "b"),
    ("late_s", {"cached": [prompt(1, 12)], "prefilling": [prompt(2, 33)]}, prompt(1, 13), 0, "b"),
    ("cold_share", {"cached": [prompt(1, 12)], "prefilling": [prompt(2, 12)]}, prompt(1, 13), 0, "a"),
    ("next_up_s", {"homes": "a", "prefilling": [prompt(2, 2)]}, prompt(1, 4), 0, "a"),
    ("on_time_s", {"homes": "a", "replies": {"a": 1}}, prompt(1, 19), 0, "a"),
    ("ageing", {"homes": "a", "replies": {"a": 1}}, prompt(1, 60), 100, "a"),
    ("brief_s", {"homes": "a", "replies": {"a": 1}, "began_at": 0}, prompt(1, 12), 0, Wait.NEW_REPLY),
    ("grace", {"cached": [prompt(1, 60)], "replies": {"a": 1}, "began_at": 0}, prompt(1, 61), 0, Wait.NEW_REPLY),
    ("crowd", {"cached": [opening(n, 10, 1) for n in range(2, 8)]}, opening(1, 10, 1), 0, "b"),
    ("slow_turns", {"cached": [prompt(1, 12)], "slow": "a"}, prompt(1, 13), 0, "b"),
    ("follow", {"prefilling": [opening(2, 30, 1)]}, opening(1, 30, 1), 0, Wait.PREFIX),
]


FAST = {"pool": 0.01}
POOLED_TABLE = [
    ("load", FAST | {"cached": [prompt(1, 100)], "replies": {"a": 5}}, prompt(1, 100), 0, "a"),
    ("batching", FAST | {"replies": {"a": [100], "b": 1}}, prompt(1, 1), 0, "b"),
    ("backed_up", FAST | {"homes": "abcd", "replies": {"b": 1}, "held": 4}, prompt(1, 1), 0, "b"),
    ("company", FAST | {"cached": IDLE, "held": 4}, prompt(1, 1), 0, "a"),
    ("pace", FAST | {"replies": {"b": [2]}, "young": "a"}, prompt(1, 12), 0, "b"),
    ("full", FAST | {"cached": [prompt(1, 100)], "replies": {"a": [190]}}, prompt(1, 100), 0, "b"),
    (
        "reloading",
        {"pool": 1, "cached": [prompt(n, 130) for n in range(2, 10)], "replies": {"b": 1}},
        prompt(1, 19),
        0,
        "b",
    ),
]


def choice(made, request, waited_s, weights):
    made.policy = lambda job, view: None
    job = made.arrive(request, 0)
    made.policy = partial(aggregate, weights=weights)
    decision = made.decide(job, waited_s).decision
    return decision if isinstance(decision, Wait) else decision.home.id


@pytest.mark.parametrize(("weight", "setup", "request_", "waited_s", "expected"), TABLE, ids=[row[0] for row in TABLE])
def test_the_choice_and_the_weight_that_makes_it(weight, setup, request_, waited_s, expected):
    assert choice(state(**setup), request_, waited_s, WEIGHTS) == expected
    assert choice(state(**setup), request_, waited_s, replace(WEIGHTS, **{weight: 0})) != expected


@pytest.mark.parametrize(
    ("weight", "setup", "request_", "waited_s", "expected"), POOLED_TABLE, ids=[row[0] for row in POOLED_TABLE]
)
def test_the_choice_with_a_pool_and_the_weight_that_makes_it(weight, setup, request_, waited_s, expected):
    assert choice(state(**setup), request_, waited_s, POOLED) == expected
    assert choice(state(**setup), request_, waited_s, replace(POOLED, **{weight: 0})) != expected


def test_every_weight_has_a_row():
    assert {row[0] for row in TABLE + POOLED_TABLE} == {weight.name for weight in fields(Weights)}
