"""Replay against a scripted server on a real socket."""

import asyncio
import json
import signal
import sys

import numpy as np
import pytest
from aiohttp import web

from loadgen.replay.client import StreamedReply, Target, find_model
from loadgen.replay.replay import replay
from loadgen.report.run_warnings import warnings
from loadgen.runs.folder import RunWriter, load_results
from loadgen.traces.trace import Session, Trace, Turn
from router.inputs import InputError
from tests.loadgen.runs.samples import setup


def event(document):
    return f"data: {json.dumps(document)}\r\n\r\n".encode()


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


ROLE = delta(role="assistant", content="")
TOKEN = delta(content="a")
LAST = delta("length")
DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 44, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 16}}
WHOLE = [ROLE, TOKEN, LAST, event({"choices": [], "usage": USAGE}), DONE]


class ScriptedServer:
    """Each reply plays `script`: bytes are sent, and a function is awaited with the request."""

    def __init__(self):
        self.script = WHOLE
        self.status = 200
        self.headers = {}
        self.models = ["m"]
        self.context = None
        self.seen = []

    async def list_models(self, request):
        if request.headers.get("authorization") == "Bearer wrong":
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": model, "max_model_len": self.context} for model in self.models]})

    async def generate(self, request):
        self.seen.append((request.path, request.headers, await request.json()))
        response = web.StreamResponse(status=self.status, headers={"content-type": "text/event-stream", **self.headers})
        await response.prepare(request)
        for step in self.script:
            if callable(step):
                await step(request)
            else:
                await response.write(step)
        return response


@pytest.fixture
async def server():
    server = ScriptedServer()
    app = web.Application()
    app.router.add_get("/v1/models", server.list_models)
    app.router.add_post("/v1/{route:.*}", server.generate)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield server
    await runner.cleanup()


def session(name="s", turns=1, start_s=0.0, think_s=0.0, named=True):
    """Return a session whose prompt grows by two blocks with each turn."""

    def turn(blocks):
        block_ids = np.arange(blocks, dtype=np.uint64)
        return Turn(offset_s=0, think_s=think_s, input_tokens=16 * blocks, output_tokens=3, block_ids=block_ids)

    return Session(name, named, start_s, tuple(turn(2 * number) for number in range(1, turns + 1)))


@pytest.fixture
def play(server, tmp_path):
    def play(*sessions, speed=1, **target):
        workload = Trace("test", sessions or (session(),), block_size=16)
        return replay(workload, Target(server.url, **target), RunWriter(tmp_path, setup()), speed)

    return play


async def test_a_request_names_its_session_and_forces_its_length(server, play):
    await play(api_key="secret")
    ((path, headers, body),) = server.seen
    assert path == "/v1/chat/completions"
    assert headers["authorization"] == "Bearer secret"
    assert headers["x-session-id"] == "s"
    assert body["model"] == "m"
    assert body["max_tokens"] == 3
    assert body["ignore_eos"] is True


async def test_a_reply_is_recorded_and_saved(server, play, tmp_path):
    server.headers = {"x-router-worker": "w", "x-router-prefill-worker": "p", "x-router-reason": "heavy"}
    run = await play()
    (record,) = run.records
    assert record.error is None
    assert record.worker == "w"
    assert record.prefill_worker == "p"
    assert record.reason == "heavy"
    assert record.input_tokens == 44
    assert record.output_tokens == 3
    assert record.cached_tokens == 16
    assert load_results(tmp_path) == ([run], [])


async def test_token_prompts_go_to_completions_and_unnamed_sessions_stay_unnamed(server, play):
    server.script = [event({"choices": [{"text": "abc", "finish_reason": "length"}]}), DONE]
    run = await play(session(named=False), chat=False)
    ((path, headers, body),) = server.seen
    assert path == "/v1/completions"
    assert len(body["prompt"]) == 32
    assert "x-session-id" not in headers
    (record,) = run.records
    assert record.error is None
    assert record.output_tokens == 3
    assert record.cached_tokens is None


async def test_a_session_name_stays_text_in_its_header(server, play):
    await play(session("会\r\nx: y"))
    ((_, headers, _),) = server.seen
    assert headers["x-session-id"] == "%E4%BC%9A%0D%0Ax:%20y"


async def test_turns_keep_their_order_and_think_in_trace_seconds(play):
    first, second = (await play(session(turns=2, start_s=20, think_s=30), speed=1000)).records
    assert first.due_s == 20
    assert second.due_s == first.end_s + 30
    for record in first, second:
        assert record.due_s <= record.sent_s < record.first_token_s <= record.end_s


async def test_no_request_waits_for_a_connection(server, play):
    together = asyncio.Barrier(150)
    server.script = [lambda _: together.wait(), *WHOLE]
    run = await play(*(session(str(n)) for n in range(150)), timeout_s=60)
    assert run.score.requests == 150
    assert run.score.failed == 0


async def test_it_says_when_it_could_not_keep_up(play):
    assert "could not keep up" in warnings([await play(speed=1e9)])[0]


async def test_short_replies_are_pointed_out(server, play):
    server.script = [TOKEN, delta("stop"), DONE]
    run = await play()
    assert run.records[0].ideal_latency_s == run.records[0].ideal_prefill_s
    assert "shorter than the trace's" in warnings([run])[-1]


async def cut_connection(request):
    request.transport.close()


@pytest.mark.parametrize(
    ("status", "script", "error"),
    [
        (400, [b'{"error": {"message": "too\\nlong"}}'], "HTTP 400: too long"),
        (400, [b'{"object": "error", "message": "too long"}'], "HTTP 400: too long"),
        (401, [b"bad key secret"], "HTTP 401: bad key …"),
        (200, [TOKEN, event({"error": {"message": "died"}}), DONE], "error in the stream: died"),
        (200, [TOKEN, delta("abort"), DONE], "the engine ended the reply with 'abort'"),
        (200, [ROLE, TOKEN], "the stream ended before the reply did"),
        (200, [ROLE, DONE], "the stream ended before the reply did"),
        (200, [TOKEN, cut_connection], "the connection was cut in mid-reply"),
        (200, [b"data: {oops\n\n"], "unreadable event"),
    ],
)
async def test_failures_are_recorded_and_the_session_goes_on(server, play, status, script, error):
    server.status = status
    server.script = script
    run = await play(session(turns=2), api_key="secret")
    assert [record.error[: len(error)] for record in run.records] == [error, error]


async def test_a_timeout_fails_a_request_that_hangs(server, play):
    server.script = [TOKEN, lambda _: asyncio.Event().wait()]
    assert (await play(timeout_s=0.05)).records[0].error == "timed out"


@pytest.mark.parametrize(
    "token", [{"content": "a"}, {"reasoning": "a"}, {"reasoning_content": "a"}, {"tool_calls": [{}]}]
)
def test_the_first_token_is_not_the_role_or_a_heartbeat_however_bytes_are_split(token):
    reply = StreamedReply()
    for now_s, chunk in enumerate([b": keep-alive\n\n", ROLE, event({"choices": []}), delta(**token), LAST, DONE]):
        for byte in chunk:
            reply.feed(bytes([byte]), now_s)
    reply.end(9)
    assert reply.first_token_s == 3
    assert reply.error is None


def test_the_longest_stall_is_between_two_tokens_and_a_heartbeat_does_not_end_it():
    token = delta(content="a")
    reply = StreamedReply()
    for now_s, chunk in [(0, ROLE), (20, token), (21, token), (23, b": keep-alive\n\n"), (25, token), (26, token)]:
        reply.feed(chunk, now_s)
    assert reply.longest_stall_s == 4


@pytest.mark.parametrize("url", ["h:1", "http://h:1/", "http://h:1/v1/", "http://h:1/v1/chat/completions"])
def test_a_url_is_taken_as_people_give_it(url):
    assert str(Target(url).root / "v1/models") == "http://h:1/v1/models"


async def test_a_wrong_key_or_an_unclear_model_is_refused_before_the_run(server):
    with pytest.raises(InputError, match="--api-key"):
        await find_model(Target(server.url, "m", "wrong"))
    server.models = ["a", "b"]
    with pytest.raises(InputError, match="lists a, b: name one with --model"):
        await find_model(Target(server.url))


async def start_command(server, tmp_path, *starts_s):
    """Start `loadgen replay` on a trace with one request at each of these times."""
    rows = [{"chat_id": n, "parent_chat_id": -1, "timestamp": start_s} for n, start_s in enumerate(starts_s)]
    sizes = {"input_length": 1024, "output_length": 3, "hash_ids": [1, 2]}
    return await start_command_on(server, tmp_path, [row | sizes for row in rows])


async def start_command_on(server, tmp_path, rows):
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = ["replay", "trace.jsonl", "--url", server.url, "--time-unit", "s", "--out", "out", "--json"]
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", "loadgen.cli", *arguments, cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )


async def test_the_command_compacts_a_conversation_to_the_context_that_the_server_lists(server, tmp_path):
    server.context = 8_192
    rows = [
        {"session_id": "a", "timestamp": 0, "think_time": 0, "input_length": length, "output_length": 3}
        for length in (6_000, 9_000)
    ]
    process = await start_command_on(server, tmp_path, rows)
    output, _ = await process.communicate()
    assert json.loads(output)["warnings"][0].startswith("Compacted 1 of 1 session to fit the context of 8,192 tokens.")
    assert [body["max_tokens"] for _, _, body in server.seen] == [3, 250, 3]


async def test_the_command_exits_1_when_requests_fail(server, tmp_path):
    server.status = 503
    process = await start_command(server, tmp_path, 0)
    output, _ = await process.communicate()
    assert process.returncode == 1
    assert json.loads(output)["verdict"] == "No request succeeded."


async def test_ctrl_c_keeps_the_records_and_still_reports(server, tmp_path):
    process = await start_command(server, tmp_path, 0, 3000)
    records = tmp_path / "out/records.jsonl"
    while process.returncode is None and not (records.exists() and records.stat().st_size):
        await asyncio.sleep(0.02)
    process.send_signal(signal.SIGINT)
    output, _ = await process.communicate()
    (run,) = json.loads(output)["runs"]
    assert process.returncode == 130
    assert not run["complete"]
    assert run["score"]["requests"] == 1
    assert "cut short" in (tmp_path / "out/report.html").read_text()
