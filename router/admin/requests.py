"""`router requests`: shows a running router's recent requests in the terminal, and where their time went."""

from datetime import datetime

from rich.text import Text

from router.admin.causes import format_duration
from router.admin.client import RouterClient
from router.admin.lookup import FoundRequest
from router.console import print_json, printable, stderr, stdout

STATE_STYLES = {"ok": "green", "open": "cyan", "client_left": "yellow"}  # any other state is a failure


async def show_requests(url: str, key: str | None, query: str, problems_only: bool, limit: int, as_json: bool) -> bool:
    """Print the requests that match a query, and return whether there are any."""
    async with RouterClient(url, key) as router:
        found = await router.requests(query, problems_only, limit)
    if as_json:
        print_json(found)
    elif found.requests:
        for request in found.requests:
            stdout.print(_draw(request), end="\n\n", soft_wrap=True)
    else:
        stderr.print(_why_none(query, problems_only, found.searched))
    return bool(found.requests)


def _why_none(query: str, problems_only: bool, searched: int) -> str:
    kind = "late or failed request, or cache miss," if problems_only else "request"
    message = f"No {kind} was found among the open ones and the last {searched:,} that have ended."
    if query:
        message += " The search needs a whole request id, session id or key name."
    return f"{message} Older requests are only in the access log."


def _format_arrival(epoch_s: float) -> str:
    """Return a local time, with its date if that is not today."""
    arrived = datetime.fromtimestamp(epoch_s).astimezone()
    is_today = arrived.date() == datetime.now().astimezone().date()
    return arrived.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M:%S")


def _draw(request: FoundRequest) -> Text:
    """Return a request's heading, and below it the summary, any cache miss, its tokens and its times."""
    record = request.record
    arrived = _format_arrival(record["time"])
    heading = Text(f"{arrived}  {record['request_id']}  ")
    heading.append(request.state.replace("_", " "), STATE_STYLES.get(request.state, "bold red"))
    heading.append(f"  {format_duration(request.elapsed_s)}")
    for field in "key", "session":
        if field in record:
            heading.append(f"  {field} {printable(record[field])}")
    summary = Text(printable(request.summary))
    miss = [Text(printable(line), "yellow") for line in (request.miss, request.advice) if line]
    details = [Text(printable(line), "dim") for line in (_placement(request), _times(request)) if line]
    return Text("\n  ").join([heading, summary, *miss, *details])


def _placement(request: FoundRequest) -> str:
    """Return a request's tokens, and the workers that served it."""
    record = request.record
    tokens = {
        "prompt": record.get("prompt_tokens") or record.get("estimated_tokens"),
        "cached": request.reused_tokens,
        "output": record.get("output_tokens"),
    }
    parts = [f"{count:,} {kind}" for kind, count in tokens.items() if count is not None]
    if "worker" in record:
        parts.append(f"on {record['worker']} ({record['reason']})")
    if "prefill_worker" in record:
        parts.append(f"prefilled on {record['prefill_worker']}")
    return ", ".join(parts)


def _times(request: FoundRequest) -> str:
    parts = request.record.get("time_s", {})
    times = ", ".join(f"{part} {format_duration(seconds)}" for part, seconds in parts.items())
    if "ttft_s" not in request.record:
        return times
    first_token = f"first token after {format_duration(request.record['ttft_s'])}"
    return f"{times}; {first_token}" if times else first_token
