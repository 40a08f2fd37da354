// Each view draws one result into `box`. `choice` holds the layer and head, and `choose` changes them.

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const say = (box, text) => element("p", box, text, "note");
const needsAttention = (draw) => (box, result, ...rest) =>
  result.attention ? draw(box, result, ...rest) : say(box, "This model makes no attention call.");

const attentionView = needsAttention((box, result, { layer, head }) => {
  const { layers, map, heads, strongest } = result.attention, picked = layers[layer]?.crossing[head];
  if (picked === undefined) {
    const spotless = !strongest.length && result.verdict === "leaks" && "worst_pair" in result.measures;
    say(box, `Mean over heads, strongest layer. Crossing: ${percent(result.measures.attention_crossing)}.`
      + (spotless ? " Attention is spotless, yet the influence leaks: the path is elsewhere." : ""));
    return tokenMap(box, result, map, { exact: strongest });
  }
  say(box, `${visible(layers[layer].module)}, head ${head}. Crossing: ${percent(picked)}.`);
  const index = layers.slice(0, layer).reduce((sum, each) => sum + each.crossing.length, head);
  return tokenMap(box, result, heads, { index, exact: strongest.filter((c) => c[3] === layer && c[4] === head) });
});

function influenceView(box, result) {
  const { examples, matrix, unit } = result.influence, places = range(examples.length);
  const largest = Math.max(1e-30, ...matrix.flatMap((row, i) => row.filter((_, j) => i !== j).map(Math.abs)));
  const z = matrix.map((row, i) => row.map((v, j) => (!v ? null : i === j ? -0.5 : 0.02 + 0.48 * Math.abs(v) / largest)));
  const label = (v) => (!v ? "0" : Math.abs(v) < 0.005 ? v.toExponential(0) : (v > 0 ? "+" : "") + v.toFixed(2));
  const ticks = { tickvals: places, ticktext: examples }, ends = [-0.5, examples.length - 0.5];
  say(box, `The change in each reader, in ${unit}, when one example's tokens are swapped.`);
  return plot(box, [{ type: "heatmap", z, zmin: -1, zmax: 1, colorscale: SCALE, showscale: false }], {
    height: squareHeight(box), ...squareAxes({ ...ticks, range: ends }, { ...ticks, range: [...ends].reverse() }),
    annotations: places.flatMap((y) => places.map((x) => ({ x, y, text: label(matrix[y][x]), showarrow: false,
      font: { size: examples.length > 5 ? 10 : 14, color: !z[y][x] ? GREY : Math.abs(z[y][x]) > 0.35 ? "white" : INK } }))),
  }, ({ x, y }) => `example ${examples[y]} reads example ${examples[x]}\n${matrix[y][x] ? `${matrix[y][x]} ${unit}` : "exactly 0"}`);
}

function reachView(box, result) {
  if (!result.side_reach) return say(box, "This batch has no input beside its tokens.");
  const { what, owners, moved } = result.side_reach, blocks = spans(result.owner);
  const shade = (value) => Math.max(0.02, Math.min(1, 1 + Math.log10(value) / 4) * 0.6);
  const z = moved.map((row, i) => row.map((v, t) => (!v ? null : result.owner[t] === owners[i] ? -shade(v) : shade(v))));
  say(box, `How far each token's output moves when one example's ${what} is changed.`
    + (result.filled ? " Green bars mark image or audio tokens." : ""));
  return plot(box, [{ type: "heatmap", z, zmin: -1, zmax: 1, colorscale: SCALE, showscale: false, ygap: 2 }], {
    height: 110 + 40 * owners.length,
    shapes: [...filledBars(result, ["x"]), ...blocks.slice(1).map(({ start }) => (
      { type: "line", x0: start - 0.5, x1: start - 0.5, yref: "y domain", y0: 0, y1: 1, line: { color: INK, width: 1.5 } }))],
    xaxis: { title: "tokens, by example", mirror: true, tickvals: blocks.map((s) => (s.start + s.end - 1) / 2), ticktext: blocks.map((s) => s.example) },
    yaxis: { title: `${what} of example`, mirror: true, range: [owners.length - 0.5, -0.5], tickvals: range(owners.length), ticktext: owners },
  }, ({ x, y }) => `${nameTokens(result, x, 1)}\nmoves by ${percent(moved[y][x])} with the ${what} of example ${owners[y]}`);
}

const masksView = needsAttention(async (box, result) => {
  const pair = element("div", box, "", "pair");
  const halves = ["Intended", "Observed: any weight at all"].map((name) => {
    const half = element("div", pair);
    say(half, name);
    return half;
  });
  await tokenMap(halves[0], result, result.intended, { flat: true });
  await tokenMap(halves[1], result, result.attention.map, { flat: true });
});

const headsView = needsAttention(async (box, result, choice, choose) => {
  const { layers } = result.attention;
  const leaked = layers.map((each) => each.crossing.map((value, head) => value + each.future[head]));
  const largest = Math.max(...leaked.flat()), whole = (count) => ({ dtick: Math.ceil(count / 16) });
  say(box, largest ? `Darkest: ${percent(largest)} of the head's attention. Click a head to open it.`
    : "No head attends across a boundary. Click a head to open it.");
  const node = await plot(box, [{ type: "heatmap", z: leaked.map((row) => row.map((v) => (v ? 0.02 + 0.98 * v / largest : 0))),
    zmin: 0, zmax: 1, colorscale: [[0, "white"], [0.01, "white"], [0.02, PALE], [0.5, CROSSED], [1, "#7f3000"]],
    showscale: false, xgap: 1, ygap: 1 }], {
    height: Math.min(420, 110 + 24 * layers.length), plot_bgcolor: "#d5d8dc",
    xaxis: { title: "head", fixedrange: true, ...whole(leaked[0].length) },
    yaxis: { title: "attention layer", autorange: "reversed", fixedrange: true, ...whole(layers.length) },
    shapes: choice.layer < 0 ? [] : [{ type: "rect", x0: choice.head - 0.5, x1: choice.head + 0.5,
      y0: choice.layer - 0.5, y1: choice.layer + 0.5, line: { color: INK, width: 2 } }],
  }, ({ x, y }) => `${visible(layers[y].module)}, head ${x}\ncrosses a boundary: ${percent(layers[y].crossing[x])}`
    + `\non first tokens and EOS: ${percent(layers[y].sinks[x])}\nsees the future: ${percent(layers[y].future[x])}`);
  node.on("plotly_click", ({ points: [{ x, y }] }) => choose(y, x));
});

const depthView = needsAttention((box, result) => {
  const { layers } = result.attention, sinks = layers.map((each) => mean(each.sinks));
  const uniform = result.measures.attention_if_uniform;
  say(box, `${result.measures.attention_crossing ? "The" : "Exactly 0 in every layer: the"} share of attention that lands on other examples.`);
  return plot(box, [
    { type: "bar", name: "others' content", y: layers.map((each, i) => mean(each.crossing) - sinks[i]), marker: { color: CROSSED } },
    { type: "bar", name: "their first tokens and EOS", y: sinks, marker: { color: PALE } },
    { name: "if uniform", x: [-0.5, layers.length - 0.5], y: [uniform, uniform], mode: "lines", line: { color: INK, dash: "dash", width: 1 } },
  ], { barmode: "stack", showlegend: true, xaxis: { title: "attention layer", dtick: Math.ceil(layers.length / 10) },
    yaxis: { title: "share of attention", range: [0, 1], tickformat: ".0%" } });
});

function distanceView(box, result) {
  const traces = [], blocks = spans(result.owner).filter((span) => span.start % result.width);
  if (result.attention && blocks.length) {
    const longest = Math.max(...blocks.map((span) => span.end - span.start));
    const at = (values) => range(longest).map((d) => mean(blocks.filter((s) => s.start + d < s.end).map((s) => values[s.start + d])));
    traces.push({ name: "attention that crosses", y: at(result.attention.by_token), line: { color: CROSSED } },
      { name: "if uniform", y: at(result.attention.uniform_by_token), line: { color: INK, dash: "dash", width: 1 } });
  }
  if (result.reach) {
    const [reader, source] = result.measures.worst_pair;
    traces.push({ name: `output of ${reader} moved by ${source}`, y: result.reach, line: { color: "#7f3000", dash: "dot" } });
  }
  if (!traces.length) return say(box, "Nothing crosses at any distance.");
  return plot(box, traces.map((trace) => ({ mode: "lines", x0: 1, ...trace })), { showlegend: true,
    xaxis: { title: "tokens past the boundary" }, yaxis: { title: "share", rangemode: "tozero", tickformat: ".0%" } });
}

function textView(box, result) {
  const sizes = { ...result.gradient_by_token }, { attributions } = result, blocks = spans(result.owner);
  const options = Object.keys(sizes).map((reader) => [`example ${reader} (gradient)`, +reader, sizes[reader], "of its gradient"]);
  if (attributions) {
    let next = 0;
    const values = result.owner.map((owner) => (owner === attributions.source ? attributions.values[next++] : 0));
    options.push([`example ${attributions.reader}'s loss (integrated gradients)`, attributions.reader, values, "nats a token"]);
  }
  const picker = options.length ? element("select", element("label", box, "What moves ")) : null;
  if (!picker) say(box, result.verdict === "leaks" ? "This leak has no gradient to shade by." : "No token moves any other example.");
  const text = element("div", box, "", "text");
  function draw() {
    const [, reader, values = [], unit] = options[picker?.selectedIndex] ?? [];
    const largest = (own) => values.reduce((most, v, t) => ((result.owner[t] === reader) === own ? Math.max(most, Math.abs(v)) : most), 0);
    const scale = { true: largest(true), false: largest(false) };
    text.replaceChildren();
    for (const { example, start, end } of blocks) {
      const paragraph = element("p", text), own = example === reader;
      element("b", paragraph, `${example}  `);
      for (let token = start; token < end; token++) {
        const word = element("span", paragraph, visible(result.tokens[token])), value = values[token] ?? 0;
        const alpha = Math.round(30 + 150 * Math.abs(value) / scale[own]).toString(16);
        if (value) word.style.background = (own ? OWN : CROSSED) + alpha;
        word.onmousemove = (event) => showTooltip(event, nameTokens(result, token, 1) + (picker ? `\n${value ? `${value} ${unit}` : "exactly 0"}` : ""));
        word.onmouseleave = hideTooltip;
      }
    }
  }
  if (picker) {
    options.forEach(([name]) => element("option", picker, name));
    picker.selectedIndex = Math.max(0, options.findIndex((option) => option[1] === result.measures.worst_pair[0]));
    picker.onchange = draw;
  }
  draw();
}

const VIEWS = {
  attention: ["Where attention goes", attentionView],
  influence: ["Who moves whom", influenceView],
  ...(data.results.some((result) => result.side_reach) && { reach: ["Whose picture, audio or source reaches which text", reachView] }),
  heads: ["Every head", headsView],
  masks: ["The intended mask against the observed one", masksView],
  depth: ["The leak by depth", depthView],
  distance: ["The leak by distance from the boundary", distanceView],
  text: ["The examples, shaded by what moves one of them", textView],
};
