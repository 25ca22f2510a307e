// Draws the verdict, the problems, the tiles, and who waits or was refused.

import { byId, element, searchLink, setChildren, setText, withCode } from "./dom.js";
import { NO_VALUE, count, duration, percent, plural } from "./format.js";

const NEARLY_FULL = 0.85;
const MOSTLY_ON_TIME = 0.9;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function setVerdict(text, tone) {
  setText(byId("verdict"), text);
  byId("verdict").className = `pill ${tone}`;
  const title = `${text} · prefill-router`;
  if (document.title !== title) document.title = title;
}

export function drawSummary(status) {
  setVerdict(...verdict(status));
  byId("problems").hidden = status.problems.length === 0;
  byId("problems").classList.toggle("mild", status.healthy);
  setChildren(byId("problems"), status.problems.map((problem) => element("li", "", ...withCode(problem))));
  setChildren(byId("tiles"), tiles(status));
}

/** Return the fleet's state in a few words, and their tone. */
function verdict(status) {
  const down = status.workers.filter((worker) => worker.state === "down").length;
  if (down) return [`${count(down)} of ${plural(status.workers.length, "worker")} down`, "bad"];
  if (!status.healthy) return ["Unhealthy", "bad"];
  if (status.saturation > 1) return ["Overloaded", "warn"];
  if (status.problems.length) return [plural(status.problems.length, "problem"), "warn"];
  return ["Healthy", "good"];
}

function tiles(status) {
  const { requests, overall, hit_ratio, tokens } = status.traffic;
  const ended = sum(Object.values(requests));
  const failed = (requests.error ?? 0) + (requests.cut ?? 0);
  const newSessions = sum(Object.values(status.waiting_sessions));
  const outputTokens = sum(Object.values(tokens).map((byKind) => byKind.output ?? 0));
  const tokensPerS = outputTokens / (status.period_s || 1);
  const isLate = overall.on_time_share !== null && overall.on_time_share < MOSTLY_ON_TIME;
  return [
    saturationTile(status.saturation),
    tile("Waiting", count(status.queued_requests), plural(newSessions, "new session"), newSessions ? "warn" : ""),
    tile(
      `Requests in ${count(status.period_s)} s`,
      count(ended),
      `${count(requests.overloaded ?? 0)} refused, ${count(failed)} failed`,
    ),
    tile(
      "First token on time",
      percent(overall.on_time_share),
      `p50 ${duration(overall.ttft_s.p50)}, p90 ${duration(overall.ttft_s.p90)}`,
      isLate ? "warn" : "",
    ),
    tile("Time per token", duration(overall.tpot_s.p50), `${count(tokensPerS)} tokens/s in all`),
    tile("Cache hits", percent(hit_ratio), "of tokens not handed off"),
  ];
}

function saturationTile(saturation) {
  if (saturation === null) return tile("Saturation", NO_VALUE, "no model is served");
  const value = saturation.toFixed(2);
  if (saturation > 1) return tile("Saturation", value, "demand exceeds room", "bad");
  if (saturation > NEARLY_FULL) return tile("Saturation", value, "nearly full", "warn");
  return tile("Saturation", value, "full at 1.00");
}

function tile(title, value, note, tone = "") {
  const lines = [element("h2", "", title), element("p", `value ${tone}`, value), element("p", "muted", note)];
  return element("div", "card", ...lines);
}

export function drawGroups(activity) {
  setChildren(byId("waiting").tBodies[0], activity.waiting.map((group) => groupRow(group, "")));
  setChildren(byId("refused").tBodies[0], activity.refused.map((group) => groupRow(group, " ago")));
}

function groupRow(group, suffix) {
  return element(
    "tr",
    "",
    element("td", "", group.key ? searchLink(group.key) : NO_VALUE),
    element("td", "", group.reason),
    element("td", "count", count(group.requests)),
    element("td", "count", duration(group.seconds) + suffix),
  );
}
