// Unpacking the evidence, and drawing token-by-token maps. A user's text only ever goes into textContent.

async function inflate(text, format) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format)));
}

function element(tag, parent, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const byId = (id) => document.getElementById(id);
element("script", document.head, await (await inflate(byId("plotly").textContent, "gzip")).text());
const data = await (await inflate(byId("evidence").textContent, "gzip")).json();
for (const [key, text] of Object.entries(data.maps)) {
  data.maps[key] = new Uint8Array(await (await inflate(text, "deflate")).arrayBuffer());
}

const { own: OWN, crossed: CROSSED, filled: FILLED } = data.colours;
const INK = "#1b1f24", GREY = "#8a8f98", PALE = "#fbcda6";
// Allowed values run from -1 to 0 and forbidden ones from 0 to 1. An exact zero is a gap, and stays white.
const SCALE = [[0, "#003554"], [0.25, OWN], [0.499, "#d3e6f3"], [0.501, PALE], [0.75, CROSSED], [1, "#7f3000"]];
const range = (count) => Array.from({ length: count }, (_, index) => index);
const percent = (x) => (x === 0 ? "exactly 0" : x >= 0.01 ? `${(100 * x).toFixed(0)}%` : x.toExponential(1));
const visible = (text) => text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (char) =>
  char === "\n" ? "\\n" : `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);

function showTooltip(event, text) {
  const tip = Object.assign(byId("tooltip"), { textContent: text, hidden: false });
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}
const hideTooltip = () => (byId("tooltip").hidden = true);

async function plot(parent, traces, layout, describe) {
  const node = element("div", parent, "", "plot");
  const axis = (given) => ({ zeroline: false, showgrid: false, showline: true, linecolor: GREY, automargin: true,
    ...given, title: { text: given.title, standoff: 6 } });
  await Plotly.newPlot(node, traces.map((trace) => ({ hoverinfo: describe ? "none" : "x+y+name", ...trace })), {
    height: 280, margin: { l: 50, r: 10, t: 10, b: 40 }, font: { size: 12, color: INK }, showlegend: false,
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis),
  }, { responsive: true, displayModeBar: false });
  if (describe) {
    node.on("plotly_hover", ({ event, points }) => event && showTooltip(event, describe(points[0])));
    node.on("plotly_unhover", hideTooltip);
  }
  return node;
}

const squareHeight = (parent) => Math.min(470, parent.clientWidth - 10);
const squareAxes = (x, y) => ({
  xaxis: { title: "example being read", constrain: "domain", mirror: true, ...x },
  yaxis: { title: "example reading", scaleanchor: "x", constrain: "domain", mirror: true, ...y },
});

function spans(owner) {
  const found = [];
  owner.forEach((example, token) => {
    if (found.at(-1)?.example !== example) found.push({ example, start: token });
    found.at(-1).end = token + 1;
  });
  return found.filter((span) => span.example);
}

// Bars beside a plot, at the tokens that an image or a clip fills.
const filledBars = (result, axes) => spans(result.filled ?? []).flatMap(({ start, end }) => axes.map((axis) => {
  const other = axis === "x" ? "y" : "x";
  return { type: "rect", fillcolor: FILLED, line: { width: 0 }, [`${axis}0`]: start - 0.5, [`${axis}1`]: end - 0.5,
    [`${other}ref`]: `${other} domain`, [`${other}0`]: 1.005, [`${other}1`]: 1.025 };
}));

function nameTokens(result, start, count) {
  const last = Math.min(start + count, result.owner.length) - 1;
  const owners = [...new Set([result.owner[start], result.owner[last]])].map((e) => (e ? `example ${e}` : "padding"));
  const text = visible(result.tokens.slice(start, last + 1).join("")).slice(0, 60);
  return `“${text}” (${last > start ? `tokens ${start}–${last}` : `token ${start}`}, ${owners.join(" to ")})`;
}

// `exact` lists single forbidden cells as [query, key, weight, layer, head]; they are drawn over a shrunken map.
async function tokenMap(parent, result, stored, { index = 0, flat = false, exact = [] } = {}) {
  const { levels, crossed, perDecade } = data.code, side = stored.shape.at(-1), { step } = stored;
  const cells = data.maps[stored.data].subarray(index * side * side), total = result.owner.length;
  const shade = (cell) => !cell ? null
    : (cell > crossed ? 1 : -1) * (flat ? 0.5 : Math.max(0.02, ((cell % crossed) - 21) / (levels - 21)));
  const blocks = spans(result.owner), named = blocks.filter((_, i) => i % Math.ceil(blocks.length / 10) === 0);
  const ticks = { tickvals: named.map((s) => (s.start + s.end - 1) / 2), ticktext: named.map((s) => s.example) };
  const outline = (corners) => blocks.flatMap((s) => [...corners.map((end) => (end ? s.end : s.start) - 0.5), null]);
  const marked = step > 1 || exact.length <= 12 ? exact : [], whole = [-0.5, total - 0.5];
  const node = await plot(parent, [
    { type: "heatmap", z: range(side).map((row) => Array.from(cells.subarray(row * side, (row + 1) * side), shade)),
      x0: (step - 1) / 2, y0: (step - 1) / 2, dx: step, dy: step, zmin: -1, zmax: 1, colorscale: SCALE, showscale: false },
    { x: outline([0, 1, 1, 0, 0]), y: outline([0, 0, 1, 1, 0]), mode: "lines", hoverinfo: "skip",
      line: { color: INK, width: blocks.length > 16 ? 0.5 : 1.5 } },
    { x: marked.map((cell) => cell[1]), y: marked.map((cell) => cell[0]), mode: "markers", visible: exact.length <= 12,
      marker: { symbol: "circle-open", color: "#7f3000", size: 14, line: { width: 2 } } },
  ], { height: squareHeight(parent), shapes: filledBars(result, ["x", "y"]),
    ...squareAxes({ range: [...whole], ...ticks }, { range: [...whole].reverse(), ...ticks }) },
  (point) => {
    if (point.curveNumber === 2) {
      const [query, key, weight, layer, head] = marked[point.pointNumber];
      return `${nameTokens(result, query, 1)}\nreads ${nameTokens(result, key, 1)}\nweight ${weight} at layer ${layer}, head ${head}`;
    }
    const [row, column] = [point.y, point.x].map((at) => Math.floor((at + 0.5) / step));
    const cell = cells[row * side + column], weight = 10 ** (((cell % crossed) - levels) / perDecade);
    const value = flat ? (cell ? "open" : "blocked")
      : `weight ${!cell ? "exactly 0" : `${cell % crossed === 1 ? "at most" : "about"} ${weight.toPrecision(2)}`}`;
    return `${nameTokens(result, row * step, step)}\nreads ${nameTokens(result, column * step, step)}\n${value}`
      + (cell > crossed ? ", across a boundary" : "");
  });
  const view = (x, y) => Plotly.relayout(node, { "xaxis.range": x, "yaxis.range": [...y].reverse() });
  node.on("plotly_relayout", () => {
    const [left, right] = node.layout.xaxis.range;
    Plotly.restyle(node, { visible: exact.length <= 12 || right - left < total / 2 }, 2);
  });
  if (exact.length) {
    const near = (at) => [at - Math.max(8, 2 * step) - 0.5, at + Math.max(8, 2 * step) + 0.5];
    element("button", parent, "Zoom to the strongest leak").onclick = () => view(near(exact[0][1]), near(exact[0][0]));
  }
  if (!flat) element("button", parent, "Show all").onclick = () => view([...whole], whole);
  if (result.filled && !flat) element("p", parent, "Green bars mark image or audio tokens.", "note");
  if (step > 1 && !flat) element("p", parent, `Each cell is the largest of ${step} × ${step} tokens; a leak always wins.`, "note");
}
