// Draws the list of requests. Each row has a bar of where its time went, and opens to show its whole record.

import { byId, element, placeChildren, searchLink, setText, withCode } from "./dom.js";
import { count, duration } from "./format.js";

// The parts of `time_s` in the order of a request's life, with their colours.
const PART_COLORS = {
  receive: "wait",
  admission: "wait",
  hold: "wait",
  failed: "failed",
  engine_queue: "wait",
  load: "load",
  prefill: "prefill",
  stalls: "stalls",
  decode: "reply",
  engine: "reply",
};
const STATE_TONES = { ok: "good", late: "warn", client_left: "warn", open: "muted" }; // any other state is a failure
const LINKED_FIELDS = ["request_id", "session", "key"];
const FIELDS_SHOWN_ELSEWHERE = ["time", "time_s", "predicted_s"];

const list = byId("requests");
const clockTime = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
let endedRows = new Map(); // a request that has ended never changes, so its row is made once

/** Return whether the reader is using the list, which must then stand still. */
export const isBeingRead = () => list.matches(":hover") || list.querySelector("[open]") !== null;

export function drawRequests(found, query) {
  const earlierRows = endedRows;
  endedRows = new Map();
  const rows = found.requests.map((request) => {
    if (request.state === "open") return newRow(request);
    const id = `${request.record.request_id} ${request.record.time}`; // a client can use one id twice
    endedRows.set(id, earlierRows.get(id) ?? newRow(request));
    return endedRows.get(id);
  });
  const hasChanged = placeChildren(list, rows);
  const [first] = found.requests;
  if (hasChanged && first?.record.request_id === query && first.state !== "open") rows[0].open = true;

  setText(byId("requests-summary"), query ? `for “${query}”` : "longest open, then latest");
  byId("requests-paused").hidden = true;
  byId("no-requests").hidden = rows.length > 0;
  setText(byId("no-requests"), whyEmpty(found, query));
}

export function drawPaused() {
  byId("requests-paused").hidden = false;
}

function whyEmpty(found, query) {
  if (!query) return found.searched ? "None was late, failed or missed its cache." : "No request has come yet.";
  return `No open request matches, nor any of the last ${count(found.searched)}. Older ones are in the access log.`;
}

function newRow(request) {
  const { record } = request;
  const state = request.state === "ok" && record.on_time === false ? "late" : request.state;
  const tokens = record.prompt_tokens ?? record.estimated_tokens;
  const summary = element(
    "summary",
    "",
    element("span", "muted", clockTime.format(record.time * 1000)),
    element("span", "", record.key ?? record.request_id),
    element("span", STATE_TONES[state] ?? "bad", state.replace("_", " ")),
    element("span", "count muted", tokens ? `${count(tokens)} tokens` : ""),
    element("span", "count", duration(request.elapsed_s)),
    partsBar(record.time_s ?? {}),
    element("span", "", request.miss ? element("span", "warn", `${request.miss} `) : "", request.summary),
  );
  const row = element("details", "", summary);
  row.addEventListener("toggle", () => row.append(...missNote(request), detail(record)), { once: true });
  return row;
}

/** Return a paragraph on the request's cache miss, if it had one. */
function missNote({ miss, advice }) {
  return miss ? [element("p", "miss", `${miss} `, ...withCode(advice))] : [];
}

function partsBar(seconds) {
  const parts = Object.keys(PART_COLORS).filter((part) => part in seconds);
  const pieces = parts.map((part) => {
    const piece = element("div", "");
    piece.dataset.color = PART_COLORS[part];
    piece.style.flexGrow = seconds[part] * 1000; // factors that add up to less than 1 would not fill the bar
    piece.title = `${part}: ${duration(seconds[part])}`;
    return piece;
  });
  return element("div", "parts", ...pieces);
}

/** Return a record's times beside all its other fields, so that a new field of the record needs no change here. */
function detail(record) {
  const fields = Object.entries(record).filter(([name]) => !FIELDS_SHOWN_ELSEWHERE.includes(name));
  const entries = fields.map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", field(name, value))),
  );
  const times = timesTable(record.time_s ?? {}, record.predicted_s ?? {});
  return element("div", "detail", times, element("dl", "", ...entries));
}

function field(name, value) {
  if (LINKED_FIELDS.includes(name)) return searchLink(value);
  if (typeof value === "number") return name.endsWith("_s") ? duration(value) : count(value);
  return typeof value === "string" ? value : JSON.stringify(value);
}

function timesTable(took, predicted) {
  const parts = Object.keys(PART_COLORS).filter((part) => part in took || part in predicted);
  const rows = parts.map((part) => {
    const name = element("th", "", part);
    name.dataset.color = PART_COLORS[part];
    const tookCell = element("td", "count", duration(took[part]));
    const predictedCell = element("td", "count muted", duration(predicted[part]));
    return element("tr", "", name, tookCell, predictedCell);
  });
  if (rows.length === 0) return element("p", "muted", "It has no times to show.");
  const headings = [element("th", "", "Part"), element("th", "count", "Took"), element("th", "count", "Predicted")];
  return element("table", "", element("tr", "", ...headings), ...rows);
}
