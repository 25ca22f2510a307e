"""The verdict of a capacity search, on made-up deployments. A load of 1 is 100 agents."""

import pytest

from loadgen.search.advice import Verdict
from tests.loadgen.search.made_up import TRAFFIC, MadeUpRunner, comparison_of


def verdict_on(capacity_of, load=None, ram_gb=None, **options):
    comparison = comparison_of(MadeUpRunner(capacity_of), **options)
    verdict = Verdict(
        findings=comparison.run(load),
        sweeps=comparison.sweeps,
        traffic=TRAFFIC,
        ram_gb=ram_gb,
        rdma=options.get("rdma", False),
        load_name="Your load",
    )
    return verdict.text()


def by_policy(**capacities):
    """Return capacities in proportion to the workers, which host memory doubles."""

    def capacity_of(deployment):
        host_memory_gain = 2 if deployment.profile.host_kv_tokens else 1
        return 1.01 * capacities.get(deployment.policy, 0.2) * host_memory_gain * deployment.workers / 8

    return capacity_of


def test_the_verdict_gives_the_agents_then_host_memory_then_the_router():
    answer, host_memory, router, recommendation, _ = verdict_on(
        by_policy(aggregate=0.5, lmetric=0.395), load=0.5, ram_gb=1024
    ).splitlines()
    assert answer.startswith(
        "About 100 agents can work at once on 8 GPUs with 1,024 GB of RAM. Your load fits, with 100% headroom."
    )
    assert host_memory.startswith("Host memory adds 104%: without it, 49 agents can work.")
    assert "a pessimistic 10 GB/s" in host_memory
    assert router == (
        "The router adds 27%: with the same memory and the best of 2 plain policies, `lmetric`, 78 agents can work."
    )
    assert recommendation == (
        "Recommended: 8 combined workers, no aggregator, private host memory of 50 GB for each GPU, policy `aggregate`."
    )


def test_a_plain_policy_that_wins_is_recommended():
    text = verdict_on(by_policy(aggregate=0.4, sticky=0.5))
    assert text.startswith("About 100 agents")
    assert "The router loses 21%" in text
    assert "policy `sticky`" in text


def test_a_rival_that_wins_is_named_but_not_recommended():
    text = verdict_on(by_policy(aggregate=0.5, lmetric=1))
    assert text.startswith("About 100 agents")
    assert "The router loses" in text
    assert "does not offer that rule" in text
    assert "policy `aggregate`" in text


def test_with_only_rivals_it_says_how_to_get_a_config():
    assert "--policy aggregate" in verdict_on(by_policy(), policies=["lmetric"])


def test_a_gap_within_the_noise_is_no_gain():
    assert "The router makes no clear difference" in verdict_on(by_policy(aggregate=0.5, sticky=0.49))


def test_the_layouts_that_lost_are_named():
    text = verdict_on(by_policy(aggregate=0.5), tp_sizes=(1, 2), aggregators=(0, 1), rdma=True)
    assert "Also tried, and no better: TP 2, 1 aggregator and a KV pool at 3 GB/s." in text


def test_ram_that_is_too_small_is_said_to_add_nothing():
    assert "Host memory adds nothing" in verdict_on(by_policy(), ram_gb=128, host_gb=0)


@pytest.mark.parametrize("words", ["No load meets the SLO", "50% of requests thrashed", "policy `aggregate`"])
def test_with_no_capacity_it_names_the_commonest_cause(words):
    assert words in verdict_on(lambda _: 0)
