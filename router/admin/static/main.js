// Asks the router for its status every few seconds, while the page is visible, and has each part draw it.

import { byId, searchAddress, setText } from "./dom.js";
import { drawMisses } from "./misses.js";
import { drawPaused, drawRequests, isBeingRead } from "./requests.js";
import { drawGroups, drawSummary, setVerdict } from "./summary.js";
import { addActivity, drawTimeline, spansKnownUntil } from "./timeline.js";
import { drawWorkers } from "./workers.js";

// A refresh of a large fleet takes the router longer, and the page must cost it under 1% of a core (bench/page.py).
const LARGE_FLEET = 16;
const REFRESH_MS = 2000;
const LARGE_FLEET_REFRESH_MS = 5000;
const TIMEOUT_MS = 8000;
const KEY_ITEM = "admin-key";
const REQUESTS_SHOWN = 20;
const MATCHES_SHOWN = 100;

const main = document.querySelector("main");
let timer;
let latestRefresh = 0;
let answeredAt = null;

/** The router has answered that this reader may not see the page. */
class Denied extends Error {
  constructor(status, message) {
    super(message);
    this.needsKey = status === 401;
  }
}

async function get(path, query) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (reply.status === 401 || reply.status === 403) throw new Denied(reply.status, (await reply.json()).error.message);
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

const currentQuery = () => new URLSearchParams(location.hash.slice(1)).get("q") ?? "";

/** Return the router's three documents. The first tells whether this reader may see any. */
async function fetchAll(withRequests) {
  const activity = await get("status/activity", { after: spansKnownUntil() });
  const q = currentQuery();
  const search = { q, problems: byId("problems-only").checked, limit: q ? MATCHES_SHOWN : REQUESTS_SHOWN };
  const [status, found] = await Promise.all([
    get("status", { recent: true }),
    withRequests ? get("status/requests", search) : null,
  ]);
  return { activity, status, found };
}

function draw({ activity, status, found }) {
  answeredAt = new Date();
  show({ data: true });
  addActivity(activity);
  drawSummary(status);
  drawTimeline(drawWorkers(status, activity.workers));
  drawGroups(activity);
  drawMisses(status.cache_misses);
  if (found) drawRequests(found, currentQuery());
  else drawPaused();
}

function drawFailure(error) {
  if (!(error instanceof Denied)) {
    const since = answeredAt ? ` The figures below are from ${answeredAt.toLocaleTimeString()}.` : "";
    show({ data: answeredAt !== null, notice: `The router does not answer (${error.message}). Trying again.${since}` });
    setVerdict("No answer", "bad");
    return;
  }
  answeredAt = null;
  byId("wrong-key").hidden = !sessionStorage.getItem(KEY_ITEM);
  sessionStorage.removeItem(KEY_ITEM);
  show(error.needsKey ? { signIn: true } : { notice: error.message });
  setVerdict("Locked", "muted");
  byId("key").focus();
}

/** Show these parts of the page, and hide the others. */
function show({ data = false, signIn = false, notice = "" }) {
  main.hidden = !data;
  main.classList.toggle("stale", notice !== "");
  byId("search").hidden = !data;
  byId("forget-key").hidden = !sessionStorage.getItem(KEY_ITEM);
  byId("sign-in").hidden = !signIn;
  byId("notice").hidden = !notice;
  setText(byId("notice"), notice);
}

/** Fetch and draw everything, and plan the next refresh. The answers to any earlier refresh are then ignored. */
async function refresh({ withRequests = true } = {}) {
  clearTimeout(timer);
  const thisRefresh = ++latestRefresh;
  if (document.hidden) return;
  const result = await fetchAll(withRequests).catch((error) => error);
  if (thisRefresh !== latestRefresh) return;
  const delayMs = result.status?.workers.length > LARGE_FLEET ? LARGE_FLEET_REFRESH_MS : REFRESH_MS;
  if (!result.needsKey) timer = setTimeout(() => refresh({ withRequests: !isBeingRead() }), delayMs);
  if (result instanceof Error) drawFailure(result);
  else draw(result);
}

/** Show the requests for the query in the page's address, which can so be sent to a colleague. */
async function search() {
  byId("query").value = currentQuery();
  await refresh();
  if (currentQuery()) byId("requests-card").scrollIntoView();
}

function onSearchSubmitted(event) {
  event.preventDefault();
  const query = byId("query").value.trim();
  if (query === currentQuery()) search();
  else location.hash = searchAddress(query);
}

byId("search").addEventListener("submit", onSearchSubmitted);
byId("query").addEventListener("input", (event) => {
  if (!event.target.value) onSearchSubmitted(event);
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  byId("key").value = "";
  search();
});
byId("forget-key").addEventListener("click", () => {
  sessionStorage.removeItem(KEY_ITEM);
  location.reload();
});
byId("problems-only").addEventListener("change", () => refresh());
byId("window").addEventListener("change", () => refresh());
document.addEventListener("visibilitychange", () => refresh({ withRequests: !isBeingRead() }));
window.addEventListener("hashchange", search);
search();
