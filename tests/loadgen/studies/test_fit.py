import random

import pytest

from loadgen.studies.fit import Timing, fit_prefill, fit_steps, fit_transfer
from router.profiles import load_profile

H20 = load_profile()
DENSE = H20.model_copy(update={"step_experts_s": 0, "prefill_token_s": 9e-3, "prefill_pair_s": 1e-6})
OVERHEADS = H20.model_copy(update={"prefill_step_s": 0.03, "step_request_s": 1e-4})
LENGTHS = [512 * 2**power + 1 for power in range(7)]
LOADS = [(2**power, 2**power * 70) for power in range(7)] + [(1, 32_000), (7, 65_000)]


def fits(profile, noise=lambda: 1):
    def ttft_s(tokens):
        chunks = [min(profile.step_budget, tokens - done) for done in range(0, tokens, profile.step_budget)]
        steps_s = sum(profile.step_base_s + profile.prefill_step_s * (chunk > 1) for chunk in chunks)
        return 0.004 + steps_s + profile.prefill_s(tokens)

    steps = fit_steps([Timing(tokens, profile.step_s(batch, tokens) * noise(), batch) for batch, tokens in LOADS])
    prefills = [Timing(tokens, ttft_s(tokens) * noise()) for tokens in LENGTHS]
    transfers = [Timing(tokens, profile.transfer_s(tokens) * noise()) for tokens in LENGTHS]
    prefill = fit_prefill(prefills, 0.004 + profile.step_base_s, steps.constants["step_base_s"], profile.step_budget)
    return steps, prefill, fit_transfer(transfers, profile.kv_token_bytes)


@pytest.mark.parametrize("profile", [H20, DENSE, OVERHEADS], ids=["experts", "dense", "overheads"])
def test_exact_timings_give_the_constants_back(profile):
    for fit in fits(profile):
        assert fit.worst_error < 0.002
        for name, value in fit.constants.items():
            if name != "step_expert_share" or profile.step_experts_s:
                assert value == pytest.approx(
                    getattr(profile, name), rel=0.01 if profile is OVERHEADS else 0.005, abs=1e-12
                ), name


def test_a_little_noise_leaves_every_constant_within_a_tenth():
    draw = random.Random(1)
    for fit in fits(H20, lambda: draw.uniform(0.99, 1.01)):
        assert 0 < fit.mean_error <= fit.worst_error < 0.02
        assert fit.constants.pop("prefill_step_s", 0) < 0.001
        assert fit.constants == pytest.approx(H20.model_dump(include=set(fit.constants)), rel=0.1)


def test_a_curve_that_bends_the_wrong_way_gets_no_negative_term():
    fit = fit_prefill([Timing(100, 1), Timing(200, 1.9), Timing(400, 3.2), Timing(800, 5)], 0, 0, 8192)
    assert fit.constants["prefill_pair_s"] == 0
    assert fit.worst_error > 0.05


def test_a_hiccup_in_the_shortest_prompt_does_not_bend_the_prefill_curve():
    timings = [Timing(tokens, 0.01 + H20.prefill_s(tokens)) for tokens in LENGTHS[:4]]
    constants = fit_prefill(timings, 0.03, H20.step_base_s, H20.step_budget).constants
    assert constants["prefill_token_s"] == pytest.approx(H20.prefill_token_s, rel=0.01)


def test_a_transfer_lost_in_noise_still_gives_a_finite_link():
    fit = fit_transfer([Timing(100, 0.03), Timing(200, 0.02), Timing(400, 0.02)], 1000)
    assert 1e6 < fit.constants["link_bytes_per_s"] < 1e8


def test_a_difference_that_noise_has_brought_to_zero_does_not_decide_the_speed():
    fit = fit_transfer([Timing(513, 1e-4), Timing(1537, 0.0237), Timing(6657, 0.0649)], 98_304)
    assert fit.constants["link_bytes_per_s"] == pytest.approx(1.2e10, rel=0.1)
