// Draws the overview. All that comes from the domain goes into text nodes, and never into markup.

/**
 * @typedef {{name: string, label: string, domain: string, kind: string, up: boolean}} Server
 * @typedef {{relays: string[], state: string}} Link
 * @typedef {{stream: string, subscribers: string[], relays: string[], duty: string, state: string}} Route
 * @typedef {{domain: string, relation: string, state: string}} Peer
 * @typedef {{time: number, published: number, delivered: number, losses: number, latency: ?number}} Point
 * @typedef {{fields: ?string, where: ?string, rate: ?string, pseudonyms: ?string}} Scope
 * @typedef {{view: number, names: string[], more: number, scopes: Scope[]}} Readers
 * @typedef {{name: string, mode: string, points: Point[], readers: Readers[]}} Stream
 * @typedef {{name: string, stream: string, action: string, key: ?string, stack: ?string, standing: string,
 *   fine: boolean}} Process
 * @typedef {{what: string, whose: string, ends: ?number, note: string, fine: boolean}} Expiring
 * @typedef {{name: string, message: string, last: string}} Alarm
 * @typedef {{domain: string, now: number, peers: Peer[], servers: Server[], links: Link[], routes: Route[],
 *   streams: Stream[], processes: Process[], more_processes: number, expiring: Expiring[], alarms: Alarm[]}} Overview
 * @typedef {Node | string} Child
 */

const REFRESH_MS = 2000;
const MAX_STREAMS = 12;
const SERVER = { width: 132, height: 44, across: 172, down: 72 };
const PLOT = { width: 340, height: 112, left: 46, top: 8, bottom: 92 };

const token = new URLSearchParams(location.search).get("token");
const choice = /** @type {HTMLSelectElement} */ (byId("choice"));
/** @type {?Overview} */
let latest = null;

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} tag @param {string} className @param {Child[]} children */
function html(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return element;
}

/** @param {string[]} headings @param {Child[][]} rows @param {string} otherwise */
function table(headings, rows, otherwise) {
  /** @param {string} tag @param {Child[]} cells */
  const row = (tag, cells) => html("tr", "", ...cells.map((cell) => html(tag, "", cell)));
  const body = html("tbody", "", ...rows.map((cells) => row("td", cells)));
  return rows.length ? html("table", "", html("thead", "", row("th", headings)), body) : html("p", "empty", otherwise);
}

/** What has not changed is left alone, so that a selection or a screen reader keeps its place.
 * @param {string} id @param {Element[]} children */
function show(id, ...children) {
  const shown = byId(id).children;
  if (shown.length !== children.length || children.some((child, index) => !child.isEqualNode(shown[index]))) {
    byId(id).replaceChildren(...children);
  }
}

/** @param {boolean} isFine @param {string} text */
function verdict(isFine, text) {
  return html("span", isFine ? "good" : "bad", text);
}

/** @param {string[]} names @param {number} most @param {number} unlisted */
function some(names, most, unlisted = 0) {
  const more = unlisted + Math.max(0, names.length - most);
  return names.slice(0, most).join(", ") + (more ? ` and ${more} more` : "");
}

/** @param {number} value */
function figure(value) {
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

/** @param {number} milliseconds */
function duration(milliseconds) {
  const units = Object.entries({ d: 86400e3, h: 3600e3, min: 60e3 });
  const [unit, size] = units.find(([, size]) => milliseconds >= 2 * size) ?? ["s", 1e3];
  return `${Math.round(milliseconds / size)} ${unit}`;
}

/** @param {string} text @param {number} most */
function clipped(text, most) {
  return text.length > most ? `${text.slice(0, most - 1)}…` : text;
}

/** Domains stand side by side, each with its servers in a grid. @param {Overview} overview */
function layOut({ domain, peers, servers }) {
  const own = { domain, relation: "this domain", state: "in touch" };
  /** @type {Map<string, {x: number, y: number}>} */
  const places = new Map();
  let left = 1;
  const boxes = [own, ...peers.filter((peer) => peer.state !== "ended")].map((peer) => {
    const inside = servers.filter((server) => server.domain === peer.domain);
    const columns = inside.length <= 3 ? 1 : Math.ceil(Math.sqrt(inside.length));
    const width = columns * SERVER.across + 64;
    inside.forEach(({ name }, index) => {
      const x = left + 32 + ((index % columns) + 0.5) * SERVER.across;
      places.set(name, { x, y: 84 + Math.floor(index / columns) * SERVER.down });
    });
    const box = { peer, x: left, width, height: 56 + Math.ceil(inside.length / columns) * SERVER.down };
    left += width + 72;
    return box;
  });
  return { places, boxes, width: left - 71, height: Math.max(...boxes.map((box) => box.height)) };
}

/** One for each stream and chain of relays, whatever its subscribers asked for. @param {Route[]} routes */
function merged(routes) {
  /** @type {Map<string, Route>} */
  const all = new Map();
  for (const route of routes) {
    const key = [route.stream, ...route.relays].join();
    const known = all.get(key) ?? route;
    const subscribers = [...new Set([...known.subscribers, ...route.subscribers])];
    all.set(key, { ...(route.duty === "active" ? route : known), subscribers });
  }
  return [...all.keys()].sort().flatMap((key) => all.get(key) ?? []);
}

/** @param {Overview} overview @param {Route[]} routes */
function drawMap(overview, routes) {
  const { places, boxes, width, height } = layOut(overview);
  const live = routes.filter((route) => route.state === "up");
  const hops = new Set(live.flatMap(({ relays }) => relays.slice(1).map((to, at) => [relays[at], to].sort().join())));
  const domains = boxes.flatMap(({ peer, x, width }) => {
    const isFine = peer.state === "in touch";
    const about = isFine ? peer.relation : `${peer.relation}, ${peer.state}`;
    return [
      svg("rect", { class: "domain", x, y: 1, width, height, rx: 10 }),
      svg("text", { class: "title", x: x + 14, y: 24 }, clipped(peer.domain, 26)),
      svg("text", { class: isFine ? "faint" : "faint bad", x: x + 14, y: 42 }, about),
    ];
  });
  const links = overview.links.flatMap(({ relays, state }) => {
    const [from, to] = relays.map((name) => places.get(name));
    if (!from || !to) return [];
    // A long link bends, so as not to seem to end at the servers that it passes.
    const [across, down] = [Math.abs(to.x - from.x), Math.abs(to.y - from.y)];
    const aside = across === 0 && down > SERVER.down ? SERVER.across : 0;
    const below = down === 0 && across > 2 * SERVER.across ? SERVER.down : 0;
    const d = `M${from.x} ${from.y}Q${(from.x + to.x) / 2 + aside} ${(from.y + to.y) / 2 + below} ${to.x} ${to.y}`;
    const look = state !== "up" ? "down" : hops.has([...relays].sort().join()) ? "route" : "idle";
    return [svg("path", { class: `link ${look}`, d }, svg("title", {}, `${relays.join(" – ")}: ${state}`))];
  });
  const servers = overview.servers.flatMap(({ name, label, kind, up }) => {
    const place = places.get(name);
    if (!place) return [];
    const [x, y] = [place.x - SERVER.width / 2, place.y - SERVER.height / 2];
    const state = kind === "broker" ? (up ? "attested" : "not attested") : up ? "up" : "down";
    const parts = [
      svg("title", {}, name),
      svg("rect", { x, y, width: SERVER.width, height: SERVER.height, rx: kind === "broker" ? 2 : 14 }),
      svg("text", { x: place.x, y: y + 19, "text-anchor": "middle" }, clipped(label, 16)),
      svg("text", { class: "faint", x: place.x, y: y + 35, "text-anchor": "middle" }, `${kind}, ${state}`),
    ];
    return [svg("g", { class: up ? "server" : "server down" }, ...parts)];
  });
  const label = overview.servers.map(({ name, kind, up }) => `${kind} ${name} is ${up ? "up" : "down"}`).join("; ");
  const frame = { width: width + 1, height: height + 2, role: "img", "aria-label": label || "There are no relays." };
  return svg("svg", frame, ...domains, ...links, ...servers);
}

/**
 * @param {Child[]} caption @param {Point[]} points @param {number} now
 * @param {[string, (point: Point) => ?number][]} series each with its class
 */
function drawPlot(caption, points, now, series) {
  const most = Math.max(0, ...series.flatMap(([, value]) => points.map((point) => value(point) ?? 0)));
  const step = 10 ** Math.floor(Math.log10(most || 1));
  const top = step * ([1, 2, 5].find((times) => times * step >= most) ?? 10);
  const span = Math.max(60e3, now - (points[0]?.time ?? now));
  const lines = series.map(([look, value]) => {
    const steps = points.map((point, index) => {
      const height = value(point);
      if (height === null || (look === "loss" && height === 0)) return "";
      const x = PLOT.width - 2 - ((now - point.time) / span) * (PLOT.width - PLOT.left - 2);
      const y = PLOT.bottom - (height / top) * (PLOT.bottom - PLOT.top);
      if (look === "loss") return `M${x} ${PLOT.bottom}V${y}`;
      return index > 0 && value(points[index - 1]) !== null ? `L${x} ${y}` : `M${x} ${y}h0`;
    });
    return svg("path", { class: `series ${look}`, d: steps.join("") });
  });
  /** @param {number} x @param {number} y @param {string} anchor @param {string} text */
  const label = (x, y, anchor, text) => svg("text", { class: "faint", x, y, "text-anchor": anchor }, text);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, "aria-hidden": "true" },
    svg("path", { class: "axis", d: `M${PLOT.left} ${PLOT.top}H${PLOT.width}M${PLOT.left} ${PLOT.bottom}H${PLOT.width}` }),
    label(PLOT.left - 6, PLOT.top + 4, "end", figure(top)),
    label(PLOT.left - 6, PLOT.bottom + 4, "end", "0"),
    label(PLOT.left, PLOT.height - 4, "start", `${duration(span)} ago`),
    label(PLOT.width, PLOT.height - 4, "end", "now"),
    ...lines,
  );
  return html("figure", "", html("figcaption", "", ...caption), picture);
}

/** @param {Stream} stream @param {number} now */
function drawStream({ name, mode, points, readers }, now) {
  const { published = 0, delivered = 0, latency = null } = points.at(-1) ?? {};
  const losses = points.reduce((sum, point) => sum + point.losses, 0);
  const rates = [html("span", "swatch first"), `${figure(published)} in`, html("span", "swatch second"), `${figure(delivered)} out`];
  const plots = [
    drawPlot([html("b", "", "Events a second"), ...rates], points, now, [
      ["first", (point) => point.published],
      ["second", (point) => point.delivered],
    ]),
    drawPlot([html("b", "", "Latency in ms"), latency === null ? "not measured" : `${figure(latency)} at worst`], points, now, [
      ["first", (point) => point.latency],
    ]),
    drawPlot([html("b", "", "Gaps"), losses ? verdict(false, `${losses} reported`) : "none"], points, now, [
      ["loss", (point) => point.losses],
    ]),
  ];
  /** @param {?string} text @param {string} otherwise */
  const code = (text, otherwise) => (text === null ? otherwise : html("code", "", text));
  const rows = readers.flatMap(({ view, names, more, scopes }) =>
    scopes.map(({ fields, where, rate, pseudonyms }, index) => [
      index ? "and also" : some(names, names.length, more),
      index ? "" : String(view),
      html("span", "", code(fields, "all"), ...(pseudonyms ? ["; pseudonyms for ", code(pseudonyms, "")] : [])),
      html("span", "", code(where, "all"), rate ? `; at ${rate} Hz` : ""),
    ]),
  );
  const access = table(["Who can read", "View", "Fields", "Events"], rows, "Its own domain decides who can read it.");
  return html("article", "", html("h3", "", name, html("small", "", mode)), html("div", "plots", ...plots), access);
}

/** @param {Overview} overview */
function troubles({ servers, links, peers, alarms, expiring, streams, now }) {
  const hasGap = (/** @type {Point} */ point) => point.losses > 0 && now - point.time < 60e3;
  return [
    ...servers.filter(({ up }) => !up).map(({ kind, name }) => `${kind} ${name} is ${kind === "relay" ? "down" : "not attested"}`),
    ...links.filter(({ state }) => state === "down").map(({ relays }) => `link ${relays.join(" – ")} is down`),
    ...peers.filter(({ state }) => state === "silent").map(({ domain }) => `${domain} is silent`),
    ...streams.filter(({ points }) => points.some(hasGap)).map(({ name }) => `${name} has gaps`),
    ...alarms.map(({ name }) => `an alarm at ${name}`),
    ...expiring.filter(({ fine }) => !fine).map(({ what, whose }) => `the ${what} of ${whose} is running out`),
  ];
}

/** @param {boolean} isFine @param {string} text */
function summarise(isFine, text) {
  const summary = byId("summary");
  summary.className = isFine ? "good" : "bad";
  if (summary.textContent !== text) summary.textContent = text;
}

/** @param {string[]} names */
function offer(names) {
  const chosen = choice.value;
  if ([...choice.options].map((option) => option.value).join() !== ["", ...names].join() || !choice.length) {
    choice.replaceChildren(new Option("all", ""), ...names.map((name) => new Option(name, name)));
    choice.value = names.includes(chosen) ? chosen : "";
  }
}

/** @param {Overview} overview */
function draw(overview) {
  const { now, alarms, more_processes: unlisted } = overview;
  document.title = `${overview.domain} · Sealbus`;
  byId("domain").textContent = overview.domain;
  offer(overview.streams.map(({ name }) => name));
  /** @param {string} stream */
  const isChosen = (stream) => ["", stream].includes(choice.value);
  const found = [...new Set(troubles(overview))];
  summarise(!found.length, found.length ? `Needs attention: ${some(found, 4)}.` : "All is well.");

  byId("alarms").hidden = !alarms.length;
  const raised = alarms.map(({ name, last, message }) => [verdict(false, name), new Date(last).toLocaleString(), message]);
  show("alarms", table(["Alarm at", "Last raised", "What"], raised, ""));

  const routes = overview.routes.filter(({ stream }) => isChosen(stream));
  show("map", drawMap(overview, routes));
  const planned = merged(routes).slice(0, 200).map(({ stream, subscribers, relays, duty, state }) => {
    return [stream, some(subscribers, 4), relays.join(" → "), duty, verdict(state === "up", state)];
  });
  show("routes", table(["Stream", "Route to", "Relays", "Duty", "State"], planned, "No routes are planned."));

  const streams = overview.streams.filter(({ name }) => isChosen(name));
  const rest = streams.length > MAX_STREAMS ? `Choose among all ${streams.length} at the top.` : "";
  const drawn = streams.slice(0, MAX_STREAMS).map((stream) => drawStream(stream, now));
  show("stream-list", ...drawn, html("p", "empty", streams.length ? rest : "There are no streams."));

  const processes = overview.processes.filter(({ stream }) => isChosen(stream));
  const uses = processes.map(({ name, action, stream, key, stack, standing, fine }) => {
    return [name, action, stream, key ?? "–", stack ? html("code", "", stack) : "–", verdict(fine, standing)];
  });
  const headings = ["Member", "Does", "Stream", "Key", "Stack", "Standing"];
  const others = html("p", "empty", unlisted ? `sealbus status lists ${unlisted} more.` : "");
  show("processes", table(headings, uses, "Nobody is publishing or subscribing."), others);

  const ending = overview.expiring.map(({ what, whose, ends, note, fine }) => {
    const when = ends === null ? "–" : ends > now ? `in ${duration(ends - now)}` : "ended";
    return [fine ? what : verdict(false, `⚠ ${what}`), whose, when, note];
  });
  show("expiring", table(["What", "Whose", "Ends", "Note"], ending, "Nothing is running out."));
}

async function fetchOverview() {
  const options = { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(10e3) };
  const response = await fetch("overview", options).catch(() => null);
  if (response?.ok) return /** @type {Overview} */ (await response.json());
  if (response?.status === 401) throw new Error("The authority has restarted. Open the link that it has printed.");
  throw new Error(response ? await response.text() : "The authority does not answer.");
}

async function refresh() {
  try {
    if (byId("pause").ariaPressed !== "true") {
      draw((latest = await fetchOverview()));
      document.body.className = "";
    }
  } catch (error) {
    document.body.className = "stale";
    summarise(false, `${/** @type {Error} */ (error).message} What is shown is out of date.`);
  }
  setTimeout(refresh, REFRESH_MS);
}

choice.addEventListener("change", () => latest && !document.body.className && draw(latest));
byId("pause").addEventListener("click", () => (byId("pause").ariaPressed = String(byId("pause").ariaPressed !== "true")));
refresh();
