"""Every route, header, reason and metric that the docs name exists."""

import re

from router.admin.access import PROXY_HEADERS
from router.engines import PRIORITY_HEADER as VLLM_PRIORITY_HEADER
from router.proxy import PRIORITY_HEADER
from router.scheduling import Reason
from tests.manual import ROOT, inline_code, words_matching
from tests.rig import ADMIN_KEY, HEAVY, body, rig, words

NOT_OUR_ROUTES = {
    "/admin",  # only the start of some
    "/dev/shm",
    "/opt/prefill-router",
    # These are the engines' and LMCache's.
    "/inference/v1/abort_requests",
    "/invocations",
    "/scale_elastic_ep",
}


async def has_route(r, route):
    """Return whether the router has `METHOD /path`, or `/path` with GET or POST. It may refuse the empty request."""
    method, _, path = route.rpartition(" ")
    path = path.replace("/ID", "/resp_1")
    made_up_path = "/admin/no-such-route" if path.startswith("/admin/") else "/no-such-route"
    for tried_method in [method] if method else ["GET", "POST"]:
        answer = await r.send(tried_method, path, json={}, headers={"x-api-key": ADMIN_KEY})
        no_route = await r.send(tried_method, made_up_path, json={}, headers={"x-api-key": ADMIN_KEY})
        is_unknown = answer.status == 404 and answer.data == no_route.data
        if not is_unknown and answer.status != 405:
            return True
    return False


async def test_every_route_exists():
    routes = {mention.code for mention in inline_code(r"((GET|POST|PUT|PATCH|DELETE) )?/\S+")} - NOT_OUR_ROUTES
    assert "POST /v1/chat/completions" in routes
    async with rig(1, admin_key=ADMIN_KEY) as r:
        assert [route for route in sorted(routes) if not await has_route(r, route)] == []


async def test_a_wrong_route_would_be_noticed():
    wrong_routes = "/v1/chat", "GET /v1/chat/completions", "GET /admin/worker", "PUT /admin/workers", "PUT /workers"
    async with rig(1, admin_key=ADMIN_KEY) as r:
        assert [route for route in wrong_routes if await has_route(r, route)] == []


async def test_every_header_is_sent_or_read():
    async with rig(1, 1, admin_key=ADMIN_KEY) as r:
        handed_off = await r.ask("chat", body("chat", words(2 * HEAVY)))
        without_key = await r.send("GET", "/admin/workers")
        session_headers = r.router.config.session_headers
    # `test_every_route_exists` relies on x-api-key.
    known = [*handed_off.headers, *session_headers, *PROXY_HEADERS, PRIORITY_HEADER, VLLM_PRIORITY_HEADER, "x-api-key"]
    known += without_key.headers
    documented = {name.lower() for name in words_matching(r"(?i)(?<![\w-])x-[a-z-]+[a-z]")}
    assert "x-router-worker" in documented
    assert documented - {name.lower() for name in known} == set()


def test_the_table_of_reasons_is_complete():
    table = (ROOT / "docs/api.md").read_text().partition("| Reason |")[2].partition("\n\n")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)`", table)) == {reason.value for reason in Reason}


def test_every_metric_is_in_the_reference():
    """tests/deploy/test_monitoring.py holds that reference to a running router."""
    reference = re.findall(r"(?m)^\| `(router_\w+)`", (ROOT / "docs/metrics.md").read_text())
    series = words_matching(r"(?<![\w/])router_\w+[a-z]\b")
    assert "router_saturation" in series
    names = {re.sub(r"_(bucket|count|sum)$", "", name) for name in series}
    assert names - set(reference) == set()
