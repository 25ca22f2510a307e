// Draws the cache misses by key and cause, with the key that lost most GPU time first.

import { byId, element, searchLink, setChildren, setText, withCode } from "./dom.js";
import { NO_VALUE, count, duration } from "./format.js";

const GROUPS_SHOWN = 10;
const NO_KEY = "none";

export function drawMisses({ groups, period_s }) {
  const shown = groups.slice(0, GROUPS_SHOWN);
  setChildren(byId("misses").tBodies[0], shown.map(row));

  const period = `in the last ${count(Math.max(1, period_s / 60))} min`;
  const lostS = groups.reduce((total, group) => total + group.lost_gpu_s, 0);
  const cut = groups.length > shown.length ? `; the first ${shown.length} of ${count(groups.length)} rows` : "";
  setText(byId("misses-summary"), groups.length ? `${duration(lostS)} of GPU time lost ${period}${cut}` : period);
}

function row(group) {
  return element(
    "tr",
    "",
    element("td", "", group.key === NO_KEY ? NO_VALUE : searchLink(group.key)),
    element("td", "", searchLink(group.cause, group.reason)),
    element("td", "count", count(group.turns)),
    element("td", "count", duration(group.lost_gpu_s)),
    element("td", "advice muted", ...withCode(group.advice)),
  );
}
