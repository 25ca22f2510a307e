import asyncio
import json

from loadgen.fleet import DEFAULT_MODEL, Fleet
from router.profiles import load_profile

CHAT = "/v1/chat/completions"
PROFILE = load_profile().model_copy(update={"block_size": 16, "kv_tokens": 4096, "context": 2048, "write_s": 0})


def small_fleet(workers=1, **options):
    return Fleet(workers, **{"profile": PROFILE, "speed": 1000, "lease_s": 1e9} | options)


def chat(topic="a", words=91, **fields):
    """100 prompt tokens by default, eight of them the template's."""
    return {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": topic + " word" * words}], **fields}


async def post(http, worker, body, path=CHAT, status=200, **options):
    async with http.post(worker.url + path, json=body, **options) as reply:
        assert reply.status == status, await reply.text()
        return await reply.json()


async def get(http, url):
    async with http.get(url) as reply:
        return await (reply.json() if reply.content_type == "application/json" else reply.text())


def events(stream):
    lines = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)
