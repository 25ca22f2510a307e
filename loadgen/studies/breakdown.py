"""Where a disaggregated request's time goes: prefill, KV transfer and decode, by input length and cache hits."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from loadgen.runs.folder import RecordedRun
from loadgen.runs.records import Record
from router.inputs import InputError
from router.profiles import load_profile
from router.scheduling import Profile

INPUT_TOKENS = (1024, 2048, 4096, 8192, 16384, 32768)
HIT_RATIOS = (0.0, 0.25, 0.5, 0.75)

_HIT_RATIO_STEP = 0.25
_MS_PER_S = 1e3

# The default profile's linear rates, as reported for 2k to 16k tokens on an H20.
_H20_PREFILL_TOKEN_MS = 0.072
_H20_TPOT_MS = 7
# The lengths at which the default profile's curves give those rates. Other profiles are read at the same lengths.
_PREFILL_RATE_TOKENS = 8192
_TPOT_CONTEXT_TOKENS = 16384


@dataclass(frozen=True)
class Measured:
    """The medians of a run's requests near one cell. A client cannot tell waiting, prefill and transfer apart."""

    requests: int
    handoffs: int
    input_tokens: int
    ttft_ms: float
    decode_ms: float  # at their TPOT, for the breakdown's number of output tokens
    total_ms: float


@dataclass(frozen=True)
class Cell:
    """The modelled times of a request with one input length and one hit ratio."""

    input_tokens: int
    hit_ratio: float
    prefill_ms: float  # at a fixed time for each token
    transfer_ms: float
    decode_ms: float
    total_ms: float
    curve_prefill_ms: float  # by the profile's curve, which includes attention
    curve_total_ms: float
    measured: Measured | None


@dataclass(frozen=True)
class Breakdown:
    """The result of `loadgen breakdown`."""

    profile: str
    prefill_token_ms: float
    output_tokens: int
    tpot_ms: float
    cells: list[Cell]
    run: str | None  # the measured run's name, and what served it
    run_requests: int | None


def linear_rates_ms(profile: Profile) -> tuple[float, float]:
    """Return the times of a prefilled token and of an output token, for a model that has no attention term."""
    if profile == load_profile():
        return _H20_PREFILL_TOKEN_MS, _H20_TPOT_MS
    prefill_token_s = profile.prefill_s(_PREFILL_RATE_TOKENS) / _PREFILL_RATE_TOKENS
    tpot_s = profile.step_s(1, _TPOT_CONTEXT_TOKENS)
    return prefill_token_s * _MS_PER_S, tpot_s * _MS_PER_S


def break_down(
    profile: Profile, prefill_token_ms: float, output_tokens: int, tpot_ms: float, run: RecordedRun | None = None
) -> Breakdown:
    """Return the times of every input length at every hit ratio, with a run's measured times where it has any."""
    records_by_cell = _group_by_nearest_cell(run.records if run else [])
    if run and not records_by_cell:
        raise InputError(
            f"run {run.setup.name!r} has no finished request near the chart's range: "
            "1k to 32k input tokens, up to 75% cached, and at least 2 output tokens"
        )

    def cell(input_tokens: int, hit_ratio: float) -> Cell:
        cached_tokens = input_tokens * hit_ratio
        new_tokens = input_tokens - cached_tokens
        prefill_ms = new_tokens * prefill_token_ms
        curve_prefill_ms = profile.prefill_s(new_tokens, cached_tokens) * _MS_PER_S
        transfer_ms = profile.transfer_s(new_tokens) * _MS_PER_S
        decode_ms = output_tokens * tpot_ms
        after_prefill_ms = transfer_ms + decode_ms
        records = records_by_cell.get((input_tokens, hit_ratio))
        return Cell(
            input_tokens=input_tokens,
            hit_ratio=hit_ratio,
            prefill_ms=prefill_ms,
            transfer_ms=transfer_ms,
            decode_ms=decode_ms,
            total_ms=prefill_ms + after_prefill_ms,
            curve_prefill_ms=curve_prefill_ms,
            curve_total_ms=curve_prefill_ms + after_prefill_ms,
            measured=_medians(records, output_tokens) if records else None,
        )

    return Breakdown(
        profile=profile.name,
        prefill_token_ms=prefill_token_ms,
        output_tokens=output_tokens,
        tpot_ms=tpot_ms,
        cells=[cell(input_tokens, hit_ratio) for input_tokens in INPUT_TOKENS for hit_ratio in HIT_RATIOS],
        run=f"{run.setup.name} ({run.setup.source})" if run else None,
        run_requests=len(run.records) if run else None,
    )


def _group_by_nearest_cell(records: Iterable[Record]) -> dict[tuple[int, float], list[Record]]:
    """Return the finished requests by the nearest input length and hit ratio. Those off the chart are left out."""
    groups = defaultdict(list)
    for record in records:
        if record.error is not None or record.tpot_s is None or not record.input_tokens:
            continue
        input_tokens = 2 ** round(math.log2(record.input_tokens))
        hit_ratio = round(record.likely_hit_tokens / record.input_tokens / _HIT_RATIO_STEP) * _HIT_RATIO_STEP
        if input_tokens in INPUT_TOKENS and hit_ratio in HIT_RATIOS:
            groups[input_tokens, hit_ratio].append(record)
    return groups


def _medians(records: list[Record], output_tokens: int) -> Measured:
    ttft_ms = median(record.ttft_s for record in records if record.ttft_s is not None) * _MS_PER_S
    tpot_ms = median(record.tpot_s for record in records if record.tpot_s is not None) * _MS_PER_S
    decode_ms = tpot_ms * output_tokens
    return Measured(
        requests=len(records),
        handoffs=sum(record.prefill_worker is not None for record in records),
        input_tokens=round(median(record.input_tokens for record in records)),
        ttft_ms=ttft_ms,
        decode_ms=decode_ms,
        total_ms=ttft_ms + decode_ms,
    )
