"""Checks that a worker accepts Messages requests as Claude Code sends them, and caches its turns."""

import secrets
from typing import Any

from router.check.cache import judge_second_turn
from router.check.errors import CheckError
from router.check.findings import CheckResult, Finding
from router.check.prompts import HELLO, SYSTEM_PROMPT, Message, first_turn, fresh_text, next_turn
from router.check.target import SPARE_TOKENS, CheckTarget
from router.protocols import MESSAGES_PATH

TURN_CHECK = "Messages turn"
_TOOLS_CHECK = "tool calls"
_THINKING_CHECK = "Messages thinking"
MESSAGES_CHECKS = (TURN_CHECK, _TOOLS_CHECK, _THINKING_CHECK)
_LEAST_THINKING_BUDGET = 1024  # that Anthropic's API allows
_THINKING_FORMS = ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": _LEAST_THINKING_BUDGET})
_TOOL = {"name": "read", "description": "Reads a file.", "input_schema": {"type": "object", "properties": {}}}
_LATE_SYSTEM_ADVICE = (
    "Claude Code adds system messages in mid-conversation. Give the engine a --chat-template that leaves them in "
    "place: if they move to the front, each turn is prefilled again. An old vLLM must be upgraded too."
)


async def check_messages(target: CheckTarget, is_needed: bool) -> list[Finding]:
    """Send two turns as Claude Code would, and then try its `thinking` field.

    A fault is a failure if the worker is needed for Claude Code, and otherwise a warning.
    """
    fault = CheckResult.FAILED if is_needed else CheckResult.WARNING
    findings = []
    first_messages = [*first_turn(target.prompt_words), _system_reminder()]
    second_messages = [*next_turn(first_messages), _system_reminder()]
    with_tools = True
    try:
        try:
            first = await target.generate(MESSAGES_PATH, _request(first_messages, with_tools))
        except CheckError as error:
            refused_tools = error.status == 400 and "tool" in error.detail
            if not refused_tools:
                raise
            advice = target.adapter.advice.enable_tool_calls or error.advice
            findings.append(target.finding(_TOOLS_CHECK, fault, error.detail, advice))
            with_tools = False
            first = await target.generate(MESSAGES_PATH, _request(first_messages, with_tools))
        second = await target.measure(MESSAGES_PATH, _request(second_messages, with_tools))
    except CheckError as error:
        return [*findings, _failed_turn(target, error, fault)]
    verdict = judge_second_turn(target, first.usage, second, _LATE_SYSTEM_ADVICE)
    if verdict.result is CheckResult.FAILED:
        verdict = verdict._replace(result=fault)
    findings.append(verdict.about(TURN_CHECK, target.id))
    findings.append(await _check_thinking(target, fault))
    return findings


def _failed_turn(target: CheckTarget, error: CheckError, fault: CheckResult) -> Finding:
    if error.status in (404, 405):
        detail = f"it has no {MESSAGES_PATH}, so Claude Code cannot use it"
        if fault is CheckResult.FAILED:
            return target.finding(TURN_CHECK, fault, detail, "Upgrade the engine, or remove the claude aliases.")
        return target.finding(TURN_CHECK, CheckResult.SKIPPED, detail)
    advice = _LATE_SYSTEM_ADVICE if error.status == 400 else error.advice
    return target.finding(TURN_CHECK, fault, error.detail, advice)


async def _check_thinking(target: CheckTarget, fault: CheckResult) -> Finding:
    """Check both forms of `thinking`. Claude Code sends one with every request, and chooses by its model's name."""
    check = _THINKING_CHECK
    context = target.identity.context
    if context and context < _LEAST_THINKING_BUDGET + SPARE_TOKENS:
        return target.finding(check, CheckResult.SKIPPED, "its context is too short to try")
    try:
        flags = await target.read_flags()
        if flags.cannot_think:
            detail = "it has no reasoning parser, so the router leaves that field out"
            return target.finding(check, CheckResult.OK, detail)
        for thinking in _THINKING_FORMS:
            request = {"messages": HELLO, "max_tokens": _LEAST_THINKING_BUDGET + 1, "thinking": thinking}
            await target.require_accepted(MESSAGES_PATH, request)
    except CheckError as error:
        advice = target.adapter.advice.enable_thinking or error.advice
        return target.finding(check, fault, error.detail, advice)
    return target.finding(check, CheckResult.OK, "it takes both forms of the field")


def _request(messages: list[Message], with_tools: bool) -> dict[str, Any]:
    """Return a request as Claude Code sends it, with a billing block that differs every time."""
    checksum = secrets.token_hex(3)[:5]
    billing = f"x-anthropic-billing-header: cc_version=2; cc_entrypoint=cli; cch={checksum};"
    request: dict[str, Any] = {
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": SYSTEM_PROMPT}],
        "messages": messages,
    }
    if with_tools:
        request["tools"] = [_TOOL]
    return request


def _system_reminder() -> Message:
    """Return a system message such as Claude Code adds in the middle of a conversation."""
    return {"role": "system", "content": f"Remember {fresh_text(words=4)}."}
