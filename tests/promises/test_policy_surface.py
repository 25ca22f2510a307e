"""What a custom policy can reach from `Job`, `View` and `Plan`. Lines of policy.txt are never removed or changed."""

import inspect
from pathlib import Path

import aiohttp
from pydantic import BaseModel

from loadgen.fleet import DEFAULT_MODEL, Fleet
from router import Config, Plan, serve
from tests.rig import Rig, body, until, words


def reachable(job, view):
    """Called for a later turn, while another request is being prefilled on the only worker."""
    (worker,) = view.homes
    ((other, prefill),) = worker.prefills.items()
    return {
        "job": job,
        "job.request": job.request,
        "job.session": job.session,
        "job.decode_start": job.decode_start,
        "type(job.phase)": type(job.phase),
        "plan": other.plan,
        "type(plan.reason)": type(other.plan.reason),
        "view": view,
        "view.sessions": view.sessions,
        "view.sessions.find()": view.sessions.find(job.request),
        "view.cost": view.cost,
        "view.cost.profile": view.cost.profile,
        **{f"view.cost.{name}": getattr(view.cost, name) for name in ("prefill", "decode", "transfer")},
        "view.cost.pauses()": view.cost.pauses(1),
        "view.cost.outlook()": view.cost.outlook(1, 0),
        "worker": worker,
        **{f"worker.{name}": getattr(worker, name) for name in ("index", "host_index", "resting")},
        **{f"worker.{name}": getattr(worker, name) for name in ("peak", "replicas", "foreign")},
        "worker.own_load()": worker.own_load(view.now),
        "worker.prefills[]": prefill,
    }


def attributes(path, thing):
    inherited = dir(BaseModel) if isinstance(thing, BaseModel) else dir(tuple) if isinstance(thing, tuple) else ()
    for name in thing.__members__ if isinstance(thing, type) else set(dir(thing)).difference(inherited):
        if not name.startswith("_"):
            value = getattr(thing, name)
            yield f"{path}.{name}"
            if inspect.isroutine(value):
                parameters = [*inspect.signature(value).parameters]
                yield from (f"{path}.{name}({', '.join(parameters[:count])})" for count in range(len(parameters) + 1))
    yield from (f"{path}.{name}" for name in ("__len__", "__iter__") if hasattr(thing, name))
    yield from (f"{path}[{place}] is {name}" for place, name in enumerate(getattr(thing, "_fields", ())))


async def seen_by_a_policy(look):
    """What `look` makes of a first turn, of a stranger's, and of the second turn while the stranger's is prefilled."""
    seen = []

    def policy(job, view):
        seen.append(look(job, view, len(seen)))
        return Plan(view.homes[0], None, view.plan(job, view.homes[0]).reason)

    async with (
        Fleet(1, speed=100) as fleet,
        serve(Config(workers=fleet.urls, port=0, access_log=False), policy) as running,
        aiohttp.ClientSession() as client,
    ):
        r, (worker,) = Rig(fleet, running, client), fleet.workers
        first = await r.ask("completions", body("completions", prompt=[500] * 1100), "s")
        worker.freeze()
        stranger = r.begin("chat", body("chat", words(20_000), stream=True))
        await until(lambda: worker.active == 1)
        second = r.begin("completions", body("completions", prompt=[500] * 1700), "s")
        await until(lambda: worker.active == 2)
        worker.thaw()
        assert first.text and (await stranger).text and (await second).reason == "home"
    return seen


async def test_every_attribute_is_still_there():
    def look(job, view, number):
        return number == 2 and {line for each in reachable(job, view).items() for line in attributes(*each)}

    declared = set(Path(__file__).with_name("policy.txt").read_text().splitlines())
    found = (await seen_by_a_policy(look))[2]
    assert sorted(declared - found) == [], "these were promised to keep working"
    assert sorted(found - declared) == [], "add these to policy.txt, or begin their names with an underscore"


async def test_they_still_mean_the_same():
    def look(job, view, _):
        session, (worker,) = job.session, view.homes
        listed = view.sessions.get(session.id) is session and session in view.sessions.named(session.name or "")
        return {
            "session": (job.first_turn, session.turns, session.active, session.tokens, len(session.blocks), listed),
            "home": (session.home == worker.id, view.home_of(job) is worker, session in view.sessions.at(worker.id)),
            "cache": (view.new_tokens(job, worker), worker.index.match(job.request.blocks), len(worker.resting)),
            "load": (worker.active, worker.decoding, worker.is_free, worker.backlog_s(view.now) > 0),
            "others": [
                (each.phase.name, each.undisturbed, dict(each.held_blocks) == {worker: 0}) for each in worker.jobs
            ],
            "fixed": (job.request.model, job.phase.name, job.plan, worker.kv_tokens, view.cost.profile.kv_tokens),
        }

    first, _, second = await seen_by_a_policy(look)
    fixed = (DEFAULT_MODEL, "WAITING", None, 279_552, 280_000)
    assert first == {
        "session": (True, 1, 1, 1100, 2, True),
        "home": (False, False, False),
        "cache": (1100, 0, 0),
        "load": (0, 0, True, False),
        "others": [],
        "fixed": fixed,
    }
    assert second == {
        "session": (False, 2, 1, 1700, 3, True),
        "home": (True, True, True),
        "cache": (1700 - 1024, 2, 0),
        "load": (1, 0, False, True),
        "others": [("PREFILLING", True, True)],
        "fixed": fixed,
    }
