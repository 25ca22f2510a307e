"""Tiny traces whose figures can be checked by hand."""

import csv
import io
import json
from datetime import datetime, timedelta

from loadgen.traces.blocks import BlockSet

HEADER = {"format": "prefill-router-trace", "version": 1, "block_size": 512, "time_unit": "s"}


def row(timestamp, input_length, hash_ids=None, output_length=10, **more):
    ids = {} if hash_ids is None else {"hash_ids": hash_ids}
    return {"timestamp": timestamp, "input_length": input_length, "output_length": output_length, **ids, **more}


def lines(*rows):
    return "".join(json.dumps(one) + "\n" for one in rows)


def save(folder, content, name="trace.jsonl"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


# Two sessions that share one block of system prompt.
CHAT = [
    row(0.0, 1100, [0, 1, 2], chat_id=0, parent_chat_id=-1),
    row(1.5, 1024, [0, 5], chat_id=1, parent_chat_id=-1),
    row(10.0, 2100, [0, 1, 2, 3, 4], chat_id=2, parent_chat_id=0),
    row(100.0, 2600, [0, 1, 2, 3, 4, 6], chat_id=3, parent_chat_id=2),
]


def conversation(name):
    def request(t, tokens, first_id=1, **more):
        ids = list(range(first_id, first_id + tokens // 64))
        return {"t": t, "type": "n", "in": tokens, "out": 5, "hash_ids": ids, "api_time": 2.0, **more}

    helper = {"t": 500.0, "type": "subagent", "requests": [request(0.0, 130, 90), request(4.0, 200, 90, think_time=2)]}
    requests = [request(0.0, 200), request(7.0, 300, out=0), helper, request(1000.0, 700, think_time=991)]
    return json.dumps({"id": name, "block_size": 64, "hash_id_scope": "local", "requests": requests})


def hashes(trace, block_size=None):
    return [trace.block_hashes(s, t, block_size or trace.block_size, partial=True) for _, s, t in trace.in_order()]


def common(one, other):
    return len(set(one) & set(other))


def outline(trace):
    """All that a trace means: sessions, times, lengths, and which blocks are the same."""
    numbers = {}
    return [
        (
            time_s,
            s.id,
            s.named,
            t.think_s,
            t.input_tokens,
            t.output_tokens,
            [numbers.setdefault(b, len(numbers)) for b in ids],
        )
        for (time_s, s, t), ids in zip(trace.in_order(), hashes(trace), strict=True)
    ]


def sessions(trace):
    return {session.id: [turn.input_tokens for turn in session.turns] for session in trace.sessions}


def lengths(trace):
    return list(sessions(trace).values())


def hits(trace):
    """For each request in the order of time, the tokens that one unbounded cache holds."""
    seen = BlockSet()
    return [min(turn.input_tokens, trace.block_size * seen.add(turn.block_ids)) for _, _, turn in trace.in_order()]


def at(seconds):
    return f"{datetime(2026, 1, 5) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S.%f}Z"


def table(*rows):
    """As a database exports it: objects are JSON in a cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for one in rows for key in one)))
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, (list, dict)) else v for k, v in one.items()} for one in rows)
    return text.getvalue()
