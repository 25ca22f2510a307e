"""The manual's worked examples give the figures that it prints, and its config for a team works."""

import re

import aiohttp
import numpy as np
import pytest

from loadgen.fleet import SimulatedFleet
from loadgen.runs.score import LatencyLimits
from loadgen.simulate.deployment import Deployment
from loadgen.simulate.simulation import Simulation, simulate
from loadgen.traces.trace import Session, Trace, Turn, blocks_covering
from router import load_config, serve
from router.profiles import load_profile
from tests.manual import ROOT, code_blocks
from tests.rig import PATHS, body
from tests.router.commands import router

BLOCK_SIZE = 512
SLICES_PAGE = (ROOT / "docs/slices.md").read_text()
ADMISSION_PAGE = (ROOT / "docs/admission.md").read_text()


def session(number, start_s, *turns):
    """Return a session that shares no prefix with another. A turn is its pause, its prompt and its reply."""
    block_ids = np.arange(1000, dtype=np.uint64) + np.uint64(1000 * number)
    return Session(
        id=str(number),
        named=True,
        start_s=start_s,
        turns=tuple(
            Turn(0, think_s, prompt, reply, block_ids[: blocks_covering(prompt, BLOCK_SIZE)])
            for think_s, prompt, reply in turns
        ),
    )


# docs/slices.md


def figures_of_two_agents(policy, a_after_b_s, a_reply_tokens):
    """Return A's time to first token, A's longest stall, and B's time to first token."""
    b_start_s = 20
    a_first_turn_s = 4.23
    a_pause_s = b_start_s + a_after_b_s - a_first_turn_s
    agent_a = session(1, 0, (None, 30_000, 2), (a_pause_s, 31_000, a_reply_tokens))
    agent_b = session(2, b_start_s, (None, 60_000, 200))
    records = simulate(Trace("example", (agent_a, agent_b), BLOCK_SIZE), Deployment(policy, load_profile(), workers=1))
    _, a_turn, b_turn = sorted(records, key=lambda record: (record.session, record.turn))
    return a_turn.ttft_s, a_turn.longest_stall_s, b_turn.ttft_s


@pytest.mark.parametrize(("a_after_b_s", "a_reply_tokens"), [(2, 200), (-1, 1000), (-1, 4000)])
def test_the_examples_of_slices(a_after_b_s, a_reply_tokens):
    whole = figures_of_two_agents("sticky", a_after_b_s, a_reply_tokens)
    sliced = figures_of_two_agents("aggregate", a_after_b_s, a_reply_tokens)
    cells = " | ".join(f"{before:.1f} → {after:.1f} s" for before, after in zip(whole, sliced, strict=True))
    assert f"for a reply of {a_reply_tokens:,} tokens | {cells} |" in SLICES_PAGE


# docs/admission.md


def test_the_example_of_admission():
    turns = [(None, 60_000, 200), *((3, 61_000 + 1000 * index, 200) for index in range(9))]
    agents = tuple(session(number, number / 1000, *turns) for number in range(100))
    simulation = Simulation(Trace("example", agents, BLOCK_SIZE), Deployment("aggregate", load_profile(), workers=8))
    records = []
    for after_s in 1, 20, 46:
        records += simulation.records(until_s=after_s)
        (admission,) = simulation.proxy.scheduler.admissions.values()
        admitted = admission.counts["", "admitted"]
        refused = admission.counts["", "refused"]
        assert f"| {after_s} s | {admitted} | {refused} |" in ADMISSION_PAGE

    records += simulation.records()
    served = [record for record in records if record.error is None]
    assert f"The {len(served) / len(turns):g} sessions that were admitted all run to their end" in ADMISSION_PAGE
    assert f"Only {sum(map(LatencyLimits().on_time, served)) / len(served):.0%} of their turns" in ADMISSION_PAGE


# docs/team.md


def team_examples(language):
    return [example.code for example in code_blocks(language) if example.page.name == "team.md"]


def add_the_teams_keys():
    """Run the page's `router keys add` commands, and return each name's secret."""
    secrets = {}
    for line in re.findall(r"(?m)^router (keys add .*)", "".join(team_examples("sh"))):
        arguments = line.split()
        added = router(*arguments)
        assert added.status == 0, added.err
        secrets[arguments[2]] = added.out.strip()
    return secrets


async def test_the_config_for_a_team_serves_claude_code_to_those_with_a_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config_text,) = team_examples("yaml")
    (tmp_path / "router.yaml").write_text(config_text)
    secrets = add_the_teams_keys()
    request = body("messages", " word" * 2000, model="claude-sonnet-4-5")

    async with SimulatedFleet(1, speed=100) as fleet:
        config = load_config(tmp_path / "router.yaml", workers=fleet.urls, host="127.0.0.1", port=0)
        async with serve(config) as served, aiohttp.ClientSession() as client:

            async def cached_tokens(name):
                headers = {"authorization": f"Bearer {secrets[name]}"}
                async with client.post(served.url + PATHS["messages"], json=request, headers=headers) as reply:
                    return (await reply.json())["usage"]["cache_read_input_tokens"]

            assert await cached_tokens("ann") == 0
            assert await cached_tokens("bob") > 0
            assert await cached_tokens("evals") == 0
            async with client.post(served.url + PATHS["messages"], json=request) as reply:
                assert reply.status == 401

    assert (tmp_path / "state.json").exists()
    assert (tmp_path / "traffic.jsonl").stat().st_size
