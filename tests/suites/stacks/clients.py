"""Clients of the router on a machine: one stream, and a steady load of them."""

import json
import subprocess
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from tests.suites.stacks.machine import wait_until

ROUTER_URL = "http://127.0.0.1:8000"
MODEL = "Qwen/Qwen3-Coder-30B-A3B-Instruct"
KEY = "the-team-key-0123456789"
SHORT_TOKENS = 8
LOAD_CLIENTS = 3
LOAD_TOKENS = 300
LONG_TOKENS = 1200
"""The simulated engines take about ten seconds for these, so the stream is still open when a stop reaches them."""

WHOLE = "whole"
CUT = "cut"
REFUSED = "refused"
"""The router was not there, or answered with an error status. A client can safely send such a request again."""


class Stream:
    """A streamed chat completion of a known length. It is made once the first token has come, or the request failed."""

    def __init__(self, machine, tokens=LONG_TOKENS, key=KEY):
        self._tokens = tokens
        body = {
            "model": MODEL,
            "messages": [{"role": "user", "content": "Count for as long as you can."}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        # curl writes to a file, since a pipe that nobody reads would hold the stream back.
        self._reply = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = machine.curl("--no-buffer", "--include", "--output", self._reply.name, "--json", json.dumps(body))
        command += ["--header", f"Authorization: Bearer {key}", f"{ROUTER_URL}/v1/chat/completions"]
        self._curl = subprocess.Popen(command)
        wait_until(lambda: not self.is_open or self._events(), "the stream has begun")

    @property
    def is_open(self):
        return self._curl.poll() is None

    @cached_property
    def outcome(self):
        """Wait for the stream's end, and return WHOLE, CUT or REFUSED."""
        self._curl.wait()
        if not self._text().startswith("HTTP/1.1 200"):
            return REFUSED
        events = self._events()
        if events[-1:] != ["[DONE]"]:
            return CUT
        usage = json.loads(events[-2]).get("usage") or {}
        return WHOLE if usage.get("completion_tokens") == self._tokens else CUT

    def _text(self):
        return Path(self._reply.name).read_text(errors="replace")

    def _events(self):
        return [line.removeprefix("data: ") for line in self._text().splitlines() if line.startswith("data: ")]


def short_reply(stack, key=KEY):
    """Return the outcome of a stream of a few tokens."""
    return Stream(stack.machine, SHORT_TOKENS, key).outcome


@contextmanager
def load(machine):
    """Keep a few streams open all through the block. Yield a Counter, which holds their outcomes once it has ended."""
    ending = threading.Event()

    def client(stream):
        seen = [stream.outcome]
        while not ending.is_set():
            seen.append(Stream(machine, LOAD_TOKENS).outcome)
        return seen

    outcomes = Counter()
    with ThreadPoolExecutor(LOAD_CLIENTS) as pool:
        clients = [pool.submit(client, Stream(machine, LOAD_TOKENS)) for _ in range(LOAD_CLIENTS)]
        try:
            yield outcomes
        finally:
            ending.set()
    for finished in clients:
        outcomes.update(finished.result())
