"""One real handoff. A home that gets no KV answers all the same, so only its counters can prove that KV arrived."""

import asyncio

from router.dialects import DIALECTS, Body, dumps
from router.engines import HANDOFFS, Engine, HandoffError, Sender
from router.preflight.report import Result
from router.preflight.target import CHAT, CheckError, CheckTarget, fresh_text


async def check_handoff(aggregator: CheckTarget, home: CheckTarget) -> tuple[Result, str, str | None]:
    name = home.config.handoff
    kind = HANDOFFS[name]
    if home.engine not in kind.engines:
        advice = "Use --handoff store." if home.engine is Engine.SGLANG else "List every worker as combined."
        return Result.FAILED, f"{name} does not work on a {home.engine} server", advice
    if aggregator.too_small or home.too_small:
        return Result.SKIPPED, "the context is too short to try", None
    words = min(aggregator.prompt_words, home.prompt_words)
    chat = {"messages": [{"role": "user", "content": fresh_text(words)}]}
    sender = Sender(aggregator.endpoint, aggregator.engine, aggregator.metrics.block_size)
    handoff, leg = kind(aggregator.client, sender), "prefill"
    try:
        async with asyncio.timeout(home.config.failures.hang_s):
            edits = {**DIALECTS[CHAT].one_token(Body(dumps(chat))), **await handoff.prefill_fields()}
            usage, reply = await aggregator.ask(CHAT, chat, edits)
            fields = handoff.decode_fields(reply)
        await handoff.wait_for_write(usage)
        leg = "decode"
        usage, counted = await home.ask_and_count(CHAT, chat, fields)
    except HandoffError as error:
        return Result.FAILED, f"the aggregator gave no KV: {error}", kind.advice
    except CheckError as error:
        return Result.FAILED, f"the {leg} leg failed: {error.detail}", kind.advice
    except TimeoutError:
        return Result.FAILED, "the prefill leg did not end", kind.advice

    if counted.received is None:
        advice = "Turn its metrics on, or list every worker as combined."
        return Result.FAILED, "the home has no counter that would show KV arriving", advice
    detail = f"{counted.received:,} of {usage.prompt_tokens or words:,} tokens arrived"
    if counted.computed is not None:
        detail += f", {counted.computed:,} were computed again"
    # A store holds whole blocks only, and its last writes may be late.
    if counted.received < words / 2:
        return Result.FAILED, detail, kind.advice
    if (counted.computed or 0) > words / 2:
        return Result.WARNING, detail, "Other requests are in these counts. Check again while the worker is idle."
    return Result.OK, detail, None
