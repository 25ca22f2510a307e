"""The logs of OpenCode, pi, Qwen Code and SWE-agent. tests/suites/clients reads those of the real OpenCode."""

import json

import pytest

from loadgen.traces.read import read_trace
from router.inputs import InputError
from tests.loadgen.traces.samples import hits, iso_time, lengths, lengths_by_session, lines, outline, save, totals

START_MS = 1_767_571_200_000  # the midnight of `iso_time`
# When each request was sent, its prompt, and how much of that was cached. Each reply takes 4 s, and has 120 tokens.
TURNS = [(0, 9600, 0), (20, 11_200, 9600), (60, 12_800, 11_200)]


def opencode_answer(sent_s, prompt, cached, session="ses_a", parts=(), **tokens):
    tokens = {"total": prompt + 120, "input": 7, "output": 100, "reasoning": 20} | tokens
    tokens["cache"] = {"read": cached, "write": prompt - cached - 7}
    time = {"created": START_MS + 1000 * sent_s, "completed": START_MS + 1000 * (sent_s + 4)}
    info = {"id": f"msg_{session}{sent_s}", "sessionID": session, "role": "assistant", "time": time, "tokens": tokens}
    return {"info": info | {"parentID": "msg_u"}, "parts": [*parts, {"type": "step-finish", "tokens": tokens}]}


def opencode_export(*answers, session="ses_a", **more):
    question = {
        "info": {"id": "msg_u", "sessionID": session, "role": "user"},
        "parts": [{"type": "text", "text": "Go"}],
    }
    info = {"id": session, "time": {"created": START_MS}, **more}
    return f"Exporting session: {session}\n" + json.dumps({"info": info, "messages": [question, *answers]}, indent=2)


def opencode(turns):
    return opencode_export(*(opencode_answer(*turn) for turn in turns))


def old_opencode(turns):
    """Return the messages as old versions keep them, whose `output` includes the reasoning."""
    return lines(*(opencode_answer(*turn, output=120)["info"] for turn in turns))


def pi(turns, session="a", more=()):
    log = [{"type": "session", "version": 3, "id": session, "timestamp": iso_time(0), "cwd": "app"}]
    for sent_s, prompt, cached in turns:
        usage = {
            "input": 7,
            "output": 120,
            "cacheRead": cached,
            "cacheWrite": prompt - cached - 7,
            "cost": {"input": 2},
        }
        answer = {"role": "assistant", "content": [], "usage": usage, "timestamp": START_MS + 1000 * sent_s}
        log.append({"type": "message", "timestamp": iso_time(sent_s - 1), "message": {"role": "user", "content": "Go"}})
        log.append({"type": "message", "timestamp": iso_time(sent_s + 4), "message": answer})
    return lines(*log, *more)


def qwen_line(seconds, line_type, **more):
    ids = {"uuid": f"{line_type}-{seconds}", "parentUuid": None, "sessionId": "a"}
    return ids | {"timestamp": iso_time(seconds), "type": line_type, **more}


def qwen_event(sent_s, prompt, cached, prompt_id="a########0"):
    counts = {"input_token_count": prompt, "output_token_count": 120, "cached_content_token_count": cached}
    counts |= {"thoughts_token_count": 20, "total_token_count": prompt + 120}
    event = {"event.name": "qwen-code.api_response", "duration_ms": 4000, "prompt_id": prompt_id, **counts}
    return qwen_line(sent_s + 4, "system", subtype="ui_telemetry", systemPayload={"uiEvent": event})


def qwen_code(turns, with_events=True, candidates=120):
    log = []
    for sent_s, prompt, cached in turns:
        usage = {"promptTokenCount": prompt, "candidatesTokenCount": candidates, "cachedContentTokenCount": cached}
        usage |= {"thoughtsTokenCount": 20, "totalTokenCount": prompt + 120}
        log.append(qwen_line(sent_s, "user", message={"role": "user", "parts": [{"text": "Go"}]}))
        if with_events:
            log.append(qwen_event(sent_s, prompt, cached))
        log.append(qwen_line(sent_s + 4, "assistant", message={"role": "model", "parts": []}, usageMetadata=usage))
    return lines(*log)


def qwen_code_with_gemini(turns):
    return qwen_code(turns, with_events=False, candidates=100)


@pytest.mark.parametrize("agent", [opencode, old_opencode, pi, qwen_code, qwen_code_with_gemini])
def test_each_agents_log_gives_the_same_session(read, agent):
    trace = read(agent(TURNS))
    assert outline(trace, "time_s", "think_s", "input_tokens", "output_tokens") == [
        (0, None, 9600, 120),
        (20, 16, 11_200, 120),
        (60, 36, 12_800, 120),
    ]
    assert len(trace.sessions) == 1
    assert hits(trace) == [0, 9600, 11_200]


def test_a_home_folder_with_all_of_them_is_one_trace(tmp_path):
    save(tmp_path, opencode(TURNS), "exports/a.json")
    save(tmp_path, pi(TURNS, session="p"), ".pi/agent/sessions/app/1.jsonl")
    save(tmp_path, qwen_code(TURNS), ".qwen/projects/app/chats/a.jsonl")
    save(tmp_path, '{"theme": "dark", "model": "m"}', ".qwen/settings.json")
    assert totals(read_trace(tmp_path)) == (9, 3 * 33_600, 9 * 120)


@pytest.mark.parametrize("agent", [opencode, pi, qwen_code])
def test_the_history_that_a_fork_copies_counts_once(tmp_path, agent):
    save(tmp_path, agent(TURNS[:2]), "a.json")
    save(tmp_path, agent(TURNS).replace('"a"', '"b"').replace("ses_a", "ses_b"), "b.json")
    assert totals(read_trace(tmp_path)) == (3, 33_600, 360)


def test_an_opencode_sub_agent_is_joined_to_its_parent_or_else_missed(tmp_path):
    state = {"metadata": {"sessionId": "ses_b"}, "time": {"start": START_MS + 1000}}
    starting = opencode_answer(*TURNS[0], parts=[{"type": "tool", "tool": "task", "state": state}])
    save(tmp_path, opencode_export(starting, opencode_answer(*TURNS[1])), "a.json")
    alone = read_trace(tmp_path)
    assert "The logs of 1 sub-agent are missing; export their sessions too, such as ses_b." in alone.notes
    assert alone.sessions[0].turns[1].think_s == 19  # the reply had ended when its tool started

    save(tmp_path, opencode_export(opencode_answer(2, 800, 0, "ses_b"), session="ses_b", parentID="ses_a"), "b.json")
    both = read_trace(tmp_path)
    assert [session.parent for session in both.sessions] == [None, "ses_a"]
    assert "sub-agents" not in both.guesses


def test_opencodes_database_is_refused_with_advice(read):
    with pytest.raises(InputError, match="opencode export"):
        read(b"SQLite format 3\0\x10\0", "opencode.db")


@pytest.mark.parametrize(("usage", "expected"), [({"input": 9000, "output": 700}, 9000), (None, 12_900)])
def test_pis_compaction_is_a_request_that_finds_nothing_cached(read, usage, expected):
    compaction = {"type": "compaction", "timestamp": iso_time(90), "summary": "Kites. " * 400, "tokensBefore": 12_900}
    trace = read(pi(TURNS, more=[compaction | {"usage": usage and usage | {"cacheRead": 0}}]))
    assert lengths(trace) == [[9600, 11_200, 12_800, expected]]
    assert trace.sessions[0].turns[-1].output_tokens == pytest.approx(700, abs=5)
    assert hits(trace)[-1] == 0


def test_qwen_codes_requests_that_leave_no_answer_are_read_from_its_events(read):
    trace = read(qwen_code(TURNS) + lines(qwen_event(30, 800, 0, prompt_id="a#explore-7f#0")))
    assert lengths_by_session(trace) == {"a": [9600, 11_200, 12_800], "a/agent-explore-7f": [800]}
    assert trace.sessions[1].parent == "a"


def trajectory(steps=3, with_queries=False, **stats):
    history = [
        {"role": "system", "content": "Fix the bug. " * 300, "agent": "main"},
        {"role": "assistant", "content": "An example.", "is_demo": True},
    ]
    recorded = []
    for step in range(steps):
        history.append({"role": "user", "content": f"Output {step}. " * 400})
        recorded.append({"action": "ls", "execution_time": step + 0.5})
        if with_queries:
            recorded[-1]["query"] = [history[0], history[-1]]
        history.append({"role": "assistant", "content": "Let me look. " * 20, "action": "ls"})
    return json.dumps({"trajectory": recorded, "history": history, "info": {"model_stats": stats}}, indent=2)


def test_swe_agents_steps_add_up_to_its_totals(tmp_path):
    save(tmp_path, trajectory(tokens_sent=10_001, tokens_received=301, api_calls=3), "a/a.traj")
    save(tmp_path, '{"a": {"model_patch": ""}}', "preds.json")
    trace = read_trace(tmp_path)
    assert totals(trace) == (3, 10_001, 301)
    assert outline(trace, "think_s") == [None, 0.5, 1.5]
    first, second, _ = lengths(trace)[0]
    assert hits(trace) == pytest.approx([0, first, second], abs=16)
    assert not trace.has_clock
    assert not trace.guesses


def test_swe_agents_own_record_of_each_prompt_is_used_and_its_parting_message_is_not(read):
    trace = read(trajectory(steps=4, with_queries=True, tokens_sent=6000, tokens_received=90, api_calls=3), "a.traj")
    assert lengths(trace) == [[2000, 2000, 2000]]


def test_a_step_that_swe_agent_asked_again_does_not_shift_the_later_ones(read):
    attempt = json.loads(trajectory(with_queries=True, tokens_sent=8000, tokens_received=120, api_calls=4))
    attempt["trajectory"].insert(1, {"action": "", "execution_time": 0, "query": attempt["history"]})
    trace = read(json.dumps(attempt), "a.traj")
    assert lengths(trace) == [[2000, 2000, 2000]]
    assert outline(trace, "think_s") == [None, 0.5, 1.5]


def test_tool_calls_are_added_to_swe_agents_count_of_the_replies(read):
    attempt = json.loads(trajectory(tokens_sent=6000, tokens_received=90, api_calls=3))
    arguments = json.dumps({"text": "four" * 1000})
    attempt["history"][-1]["tool_calls"] = [{"function": {"name": "create", "arguments": arguments}}]
    assert outline(read(json.dumps(attempt), "a.traj"), "output_tokens") == [30, 30, pytest.approx(1030, rel=0.2)]


def test_a_trajectory_with_no_totals_is_estimated(read):
    trace = read(trajectory(), "a.traj")
    assert trace.requests == 3
    assert "token counts" in trace.guesses
