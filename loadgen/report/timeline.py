"""The timeline chart: a lane for each worker, which shows prefills stalling the replies that run beside them.

A client sees only when a request was sent, and its first and last token. So prefills and transfers are drawn back from
the first token, and last as long as the profile says for the tokens that were not cached. The simulator also records
each slice of a long prefill, and those are drawn as they ran.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from loadgen.report.chart_style import BLACK, BLUE, FAINT, GREEN, WIDTH_IN, label, styled
from loadgen.report.tables import natural_order, worker_name
from loadgen.runs.folder import RecordedRun
from loadgen.runs.records import Record
from router.scheduling import Profile

_MAX_WINDOW_S = 90  # at this width, a one-second stall is still about ten pixels wide
_REQUESTS_PER_WINDOW = 600  # at the run's mean rate. A busier run gets a shorter window
_MAX_REQUESTS = 3 * _REQUESTS_PER_WINDOW
_MAX_LANES = 16
_LANE_IN = 0.33
# Lane n is centred on y = n, and is 1 high.
_BAND_HEIGHT = 0.88
_ROWS_HEIGHT = 0.8


class Mark(StrEnum):
    """The kinds of thing that the chart shows. Each value is the text of the legend."""

    PREFILL = "prefill"
    SLICE = "slice of a prefill"
    TRANSFER = "KV transfer"
    WAITING = "waiting"
    DECODING = "decoding"
    STALLED = "decoding over the TPOT limit"
    CACHE_HIT = "cache hit"
    FAILED = "failed"


_COLOURS = {
    Mark.PREFILL: "#f6c177",
    Mark.SLICE: "#f3df8a",
    Mark.TRANSFER: "#9a5cd0",
    Mark.WAITING: "#aab1b9",
    Mark.DECODING: BLUE,
    Mark.STALLED: "#d1242f",
    Mark.CACHE_HIT: GREEN,
    Mark.FAILED: BLACK,
}
_BAND_EDGE_WIDTHS = {Mark.PREFILL: 0, Mark.SLICE: 0.6}  # an edge separates slices that follow each other at once
_LINE_WIDTHS = {Mark.TRANSFER: 1.2, Mark.WAITING: 0.6, Mark.DECODING: 2, Mark.STALLED: 2}
_MARKERS = {Mark.CACHE_HIT: "o", Mark.FAILED: "x"}

Point = tuple[float, float]  # a time and a height
Shapes = dict[Mark, list[list[Point]]]


class Interval(NamedTuple):
    start_s: float
    end_s: float


def busiest_window(run: RecordedRun, all_runs: Sequence[RecordedRun]) -> Interval:
    """Return the stretch of time in which the most ideal prefill work was due.

    All runs of the same traffic get the same window, so that it favours no policy.
    """
    runs = [other for other in all_runs if other.setup.traffic == run.setup.traffic]
    records = sorted((record for other in runs for record in other.records), key=lambda record: record.due_s)
    last_end_s = max(record.end_s for record in records)
    share_that_fits = min(1, _REQUESTS_PER_WINDOW * len(runs) / len(records))
    width_s = min(_MAX_WINDOW_S, last_end_s * share_that_fits) or 1

    # Only the first 80% of a window counts, which leaves room to see that work end.
    due_s = np.array([record.due_s for record in records])
    work_before_s = np.cumsum([0, *(record.ideal_prefill_s for record in records)])
    window_ends = np.searchsorted(due_s, due_s + 0.8 * width_s)
    work_in_window_s = work_before_s[window_ends] - work_before_s[:-1]
    busiest_start_s = due_s[np.argmax(work_in_window_s)]

    left_margin_s = width_s / 20
    start_s = max(0, min(busiest_start_s - left_margin_s, last_end_s - width_s))
    return Interval(start_s, start_s + width_s)


@styled
def timeline_chart(run: RecordedRun, window: Interval) -> Figure:
    """Draw what the busiest workers did in the window. Those that prefill for others come first."""
    visible = [record for record in run.admitted if record.end_s > window.start_s and record.due_s < window.end_s]
    records = sorted(visible, key=lambda record: record.due_s)[:_MAX_REQUESTS]
    replies = Counter(worker_name(record.worker) for record in run.admitted)
    handoffs = Counter(worker_name(record.prefill_worker) for record in run.records if record.prefill_worker)
    busiest = [name for name, _ in (replies + handoffs).most_common(_MAX_LANES)]
    names = sorted(busiest, key=lambda name: (name not in handoffs, natural_order(name)))
    lanes = {name: lane for lane, name in enumerate(names)}

    height_in = 0.8 + max(1.5, _LANE_IN * len(names))
    figure = Figure(figsize=(WIDTH_IN, height_in))
    axes = figure.add_axes((0.135, 0.47 / height_in, 0.85, 1 - 0.8 / height_in))
    keys = _draw_shapes(axes, shapes(run, records, lanes))
    axes.hlines(np.arange(len(names)) - 0.5, *window, color=FAINT, linewidth=0.8, zorder=-4)
    axes.set(xlim=window, ylim=(len(names) - 0.5, -0.5), xlabel="Seconds into the run")
    axes.set_yticks(range(len(names)), [_lane_label(name, name in handoffs) for name in names])
    axes.tick_params(axis="y", length=0)
    figure.legend(keys, list(Mark), loc="upper right", ncols=len(Mark), borderpad=0, columnspacing=1.1)
    return figure


def _lane_label(name: str, hands_off: bool) -> str:
    role = "\n(aggregator)" if hands_off and "aggregator" not in name else ""
    return label(name, 20) + role


def _draw_shapes(axes: Axes, shapes: Shapes) -> list[Patch | Line2D]:
    """Draw the shapes, and return a legend key for each kind, in the order of `Mark`."""
    axes.set_rasterization_zorder(0)  # draw them as pixels, so that the page's size does not grow with the run's
    keys: list[Patch | Line2D] = []
    for mark, width in _BAND_EDGE_WIDTHS.items():
        bands = PolyCollection(shapes[mark], facecolors=_COLOURS[mark], edgecolors="white", linewidths=width, zorder=-3)
        axes.add_collection(bands)
        keys.append(Patch(color=_COLOURS[mark]))
    for mark, width in _LINE_WIDTHS.items():
        axes.add_collection(LineCollection(shapes[mark], colors=_COLOURS[mark], linewidths=width, zorder=-2))
        keys.append(Line2D([], [], color=_COLOURS[mark], linewidth=width))
    for mark, marker in _MARKERS.items():
        times_s, heights = np.reshape(shapes[mark], (-1, 2)).T
        keys += axes.plot(times_s, heights, marker, color=_COLOURS[mark], markersize=3, zorder=-1)
    return keys


def shapes(run: RecordedRun, records: list[Record], lanes: dict[str, int]) -> Shapes:
    """Return the bands, lines and points that show the records.

    A request with a handoff waits in its prefill worker's lane, and crosses to its decode worker's lane with its KV.
    """
    prefills = [_prefill_interval(record, run.setup.profile) for record in records]
    heights = _line_heights(records, prefills, lanes)
    result: Shapes = {mark: [] for mark in Mark}
    for index, (record, prefill) in enumerate(zip(records, prefills, strict=True)):
        decode_worker = worker_name(record.worker)
        prefill_worker = worker_name(record.prefill_worker or record.worker)
        if decode_worker not in lanes or prefill_worker not in lanes:
            continue
        prefill_y = heights[prefill_worker][index]
        decode_y = heights[decode_worker][index]
        prefill_end = (prefill.end_s, prefill_y)
        first_token = (record.end_s if record.first_token_s is None else record.first_token_s, decode_y)
        last_token = (record.end_s, decode_y)

        result[Mark.WAITING].append([(record.due_s, prefill_y), prefill_end])
        pieces = [*(Interval(*times_s) for times_s in record.slices), prefill]
        bands = [_band(piece, lanes[prefill_worker]) for piece in pieces]
        result[Mark.SLICE if record.slices else Mark.PREFILL] += bands
        if record.prefill_worker:
            result[Mark.TRANSFER].append([prefill_end, (prefill.end_s, decode_y), first_token])
        is_stalled = (record.tpot_s or 0) > run.setup.limits.tpot_s
        result[Mark.STALLED if is_stalled else Mark.DECODING].append([first_token, last_token])
        if record.error is not None:
            result[Mark.FAILED].append([last_token])
        elif (record.hit_tokens or 0) > record.input_tokens / 2:
            result[Mark.CACHE_HIT].append([first_token])
    return result


def _prefill_interval(record: Record, profile: Profile) -> Interval:
    """Return when the request's prefill ran or, if it was sliced, the piece after its last slice."""
    if record.first_token_s is None:
        return Interval(record.end_s, record.end_s)
    hit_tokens = record.likely_hit_tokens
    new_tokens = record.input_tokens - hit_tokens
    transfer_s = profile.transfer_s(new_tokens) if record.prefill_worker else 0
    end_s = max(record.sent_s, record.first_token_s - transfer_s)
    prefill_s = profile.prefill_s(new_tokens, hit_tokens)
    if not record.slices:
        return Interval(max(record.sent_s, end_s - prefill_s), end_s)

    # The slices' times include overheads, so subtracting them can leave too little. At least a slice's time was left.
    slices = [Interval(*times_s) for times_s in record.slices]
    last = slices[-1]
    sliced_s = sum(piece.end_s - piece.start_s for piece in slices)
    left_s = max(prefill_s - sliced_s, last.end_s - last.start_s)
    end_s = max(end_s, last.end_s)
    return Interval(max(last.end_s, end_s - left_s), end_s)


def _band(interval: Interval, lane: int) -> list[Point]:
    """Return the corners of a rectangle that fills a lane for an interval."""
    top = lane - _BAND_HEIGHT / 2
    bottom = lane + _BAND_HEIGHT / 2
    return [(interval.start_s, top), (interval.end_s, top), (interval.end_s, bottom), (interval.start_s, bottom)]


def _line_heights(
    records: list[Record], prefills: list[Interval], lanes: dict[str, int]
) -> dict[str, dict[int, float]]:
    """Return the height of each record's line in each lane that it visits, by worker and then by the record's index."""
    visits: dict[str, dict[int, Interval]] = defaultdict(dict)
    for index, (record, prefill) in enumerate(zip(records, prefills, strict=True)):
        arrival_s = record.due_s
        if record.prefill_worker:
            visits[worker_name(record.prefill_worker)][index] = Interval(record.due_s, prefill.end_s)
            arrival_s = prefill.end_s
        visits[worker_name(record.worker)][index] = Interval(arrival_s, record.end_s)
    return {name: _stack(visits[name], lane) for name, lane in lanes.items()}


def _stack(visits: dict[int, Interval], lane: int) -> dict[int, float]:
    """Return a height in the lane for each visit, such that visits that overlap in time get different heights."""
    row_ends_s: list[float] = []
    rows = {}
    for index, visit in sorted(visits.items(), key=lambda item: item[1]):
        free_rows = (row for row, end_s in enumerate(row_ends_s) if end_s < visit.start_s)
        row = next(free_rows, len(row_ends_s))
        if row == len(row_ends_s):
            row_ends_s.append(visit.end_s)
        else:
            row_ends_s[row] = visit.end_s
        rows[index] = row
    return {
        index: lane + (row + 0.5) / len(row_ends_s) * _ROWS_HEIGHT - _ROWS_HEIGHT / 2 for index, row in rows.items()
    }
