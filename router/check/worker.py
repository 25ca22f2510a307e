"""Runs the checks of a single worker in order, and holds the two that only read its pages: metrics and KV events."""

from dataclasses import replace

from router.check.cache import check_key_isolation, check_second_turn
from router.check.claude_code import is_meant_for_claude_code
from router.check.errors import expect_answer
from router.check.findings import CheckResult, Finding
from router.check.messages import check_messages
from router.check.old_vllm import check_old_vllm
from router.check.slices import check_slices
from router.check.target import CheckTarget
from router.engines import NoEvents, find_event_source

_LARGE_BLOCK_SIZE = 512


async def check_worker(target: CheckTarget) -> list[Finding]:
    """Return the findings about one worker, without those that depend on a check that it failed. Raises CheckError."""
    findings = [_check_metrics(target), *await check_old_vllm(target)]
    if target.config.kv_events:
        findings.append(await _check_kv_events(target))
    if target.context_is_too_short:
        detail = "its context is too short to try"
        return [*findings, target.finding("prefix cache", CheckResult.WARNING, detail, "Raise its context.")]

    prefix_cache, usage_details = await check_second_turn(target)
    if prefix_cache.result is CheckResult.FAILED and not target.metrics.block_size:
        # The worker does not give its block size, so the prompt may have been shorter than one block.
        target = replace(target, metrics=replace(target.metrics, block_size=_LARGE_BLOCK_SIZE))
        prefix_cache, usage_details = await check_second_turn(target)
    findings += [prefix_cache, usage_details]

    cache_owners = {key.cache_owner for key in target.config.api_keys}
    if len(cache_owners) > 1 or target.config.keys_file:
        findings.append(await check_key_isolation(target))
    if prefix_cache.result is CheckResult.OK:
        if usage_details.result is CheckResult.OK:  # slices are judged by the hits that replies report
            findings += await check_slices(target)
        findings += await check_messages(target, is_needed=is_meant_for_claude_code(target))
    return findings


def _check_metrics(target: CheckTarget) -> Finding:
    """Check that the worker reports its load and token counters, and that its KV cache can hold one whole context."""
    check = "metrics"
    kv_tokens = target.metrics.kv_tokens
    context = target.identity.context
    if not target.adapter.has_metrics:
        return target.finding(check, CheckResult.SKIPPED, "not vLLM or SGLang, so the profile gives its KV capacity")
    if target.metrics.hit_tokens is None:
        advice = target.adapter.advice.enable_metrics
        return target.finding(check, CheckResult.FAILED, "its /metrics has no token counters", advice)
    if context and kv_tokens and kv_tokens < context:
        detail = f"its KV of {kv_tokens:,} tokens cannot hold its context of {context:,}"
        return target.finding(check, CheckResult.WARNING, detail, "Give it more memory or a shorter context.")
    return target.finding(check, CheckResult.OK, "load and token counters are there")


async def _check_kv_events(target: CheckTarget) -> Finding:
    """Check that the router can tell on which port the worker publishes its KV events."""
    check = "KV events"
    try:
        async with expect_answer(target.config.failures.hang_s):
            await find_event_source(target.client, target.endpoint, target.adapter)
    except NoEvents as error:
        advice = "Give it a --kv-events-config, or set this worker's event_port, or turn kv_events off."
        return target.finding(check, CheckResult.FAILED, f"it names no port for them ({error})", advice)
    return target.finding(check, CheckResult.OK, "their port is known")
