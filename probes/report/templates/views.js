// Each view draws one result into `box`. `view` is what the address holds, and `page` has the ways to change it.

const needsAttention = (draw) => (box, result, ...rest) =>
  result.attention ? draw(box, result, ...rest) : say(box, "No attention between these tokens was seen in this model.");

function overallAttention(result) {
  const heads = rankedHeads(result), [worst] = heads;
  if (!worst.leaked) {
    const isElsewhere = result.verdict === "leaks" && "worst_pair" in result.measures;
    return `In all ${heads.length} heads, the attention that crosses is exactly 0.`
      + (isElsewhere ? " The attention seen here is spotless, yet the examples affect each other: the path is elsewhere." : "");
  }
  return `In the worst head ${percent(worst.leaked)} of attention leaks; the mean over all ${heads.length} heads is `
    + `${percent(mean(heads.map((head) => head.leaked)))}.`;
}

async function attentionView(box, result, view, page) {
  const map = attentionOf(result, view), { layer, head } = view;
  if (!map.isOverall) {
    const { module, crossing, sinks, future } = result.attention.layers[layer];
    say(box, `${visible(module)}, head ${head}. Of its attention, ${percent(crossing[head])} crosses a boundary`
      + (crossing[head] ? ` (including ${percent(sinks[head])} on others' first tokens and EOS)` : "") + ` and ${percent(future[head])} sees the future.`);
  } else {
    say(box, (layer < 0 ? "" : "This result has no such head. ") + overallAttention(result)
      + " A cell is the mean weight over a layer's heads, in the layer where that is largest.");
  }
  await attentionMap(box, result, map, view, page);
  worstHeads(box, result, view, page);
}

async function influenceView(box, result) {
  const { examples, matrix, unit, quantity, contains } = result.influence, places = range(examples.length);
  const isOwn = (reader, source) => (contains ? contains[reader][source] : reader === source);
  const largest = Math.max(1e-30, ...matrix.flatMap((row, i) => row.filter((_, j) => !isOwn(i, j)).map(Math.abs)));
  const z = matrix.map((row, i) => row.map((v, j) => (!v ? null : isOwn(i, j) ? -0.5 : 0.02 + 0.48 * Math.abs(v) / largest)));
  const label = (v) => (!v ? "0" : Math.abs(v) < 0.005 ? v.toExponential(0) : (v > 0 ? "+" : "") + v.toFixed(2));
  const ticks = { tickvals: places, ticktext: examples.map((example) => inert(String(example))) }, ends = [-0.5, examples.length - 0.5];
  const count = new Set(result.tree?.flatMap((branch) => branch.examples) ?? result.owner.filter(Boolean)).size;
  say(box, `The change in each reader's ${quantity}, in ${unit}, when one example's tokens are swapped for others.`
    + (result.tree ? " Only its last branch is swapped. A reader whose path holds that branch should move, and is blue." : "")
    + (count > examples.length ? ` This was measured for ${examples.length} of the ${count} examples.` : ""));
  const node = await plot(box, [heatmap(z)], {
    height: squareHeight(box), ...squareAxes({ ...ticks, range: ends }, { ...ticks, range: [...ends].reverse() }),
    annotations: places.flatMap((y) => places.map((x) => ({ x, y, text: label(matrix[y][x]), showarrow: false,
      font: { size: examples.length > 5 ? 10 : 14, color: !z[y][x] ? GREY : Math.abs(z[y][x]) > 0.35 ? "white" : INK } }))),
  });
  makeReadable(node, { label: "Who moves whom", columns: examples.length, rows: examples.length,
    describe: ({ x, y }) => `swapping example ${examples[x]} changes the ${quantity} of example ${examples[y]}\n`
      + `by ${matrix[y][x] ? `${matrix[y][x]} ${unit}` : "exactly 0"}` });
}

async function reachView(box, result) {
  if (!result.side_reach) return say(box, "No picture, audio or source was swapped for this result.");
  const { what, owners, moved } = result.side_reach, blocks = spans(result.owner), total = result.owner.length;
  const shade = (value) => Math.max(0.02, Math.min(1, 1 + Math.log10(value) / 4) * 0.6);
  const z = moved.map((row, i) => row.map((v, t) => (!v ? null : result.owner[t] === owners[i] ? -shade(v) : shade(v))));
  say(box, `How far each token's output moves when one example's ${what} is changed.`
    + (result.filled ? " Green bars mark image or audio tokens." : ""));
  const node = await plot(box, [heatmap(z, { ygap: 2 })], {
    height: 110 + 40 * owners.length,
    shapes: [...filledBars(result, ["x"]), ...blocks.slice(1).map(({ start }) => (
      { type: "line", x0: start - 0.5, x1: start - 0.5, yref: "y domain", y0: 0, y1: 1, line: { color: INK, width: 1.5 } }))],
    xaxis: { title: "tokens, by example", mirror: true, ...exampleTicks(result, 0, total, 16) },
    yaxis: { title: `${inert(what)} of example`, mirror: true, range: [owners.length - 0.5, -0.5],
      tickvals: range(owners.length), ticktext: owners.map((owner) => inert(String(owner))) },
  });
  makeReadable(node, { label: "What reaches which token", columns: total, rows: owners.length,
    describe: ({ x, y }) => `${nameTokens(result, x)}\n`
      + (result.owner[x] ? `moves by ${percent(moved[y][x])} with the ${what} of example ${owners[y]}` : "padding does not count") });
}

async function masksView(box, result) {
  const pair = element("div", box, "", "pair"), observed = attentionOf(result, { layer: -1 });
  const halves = ["Intended", "Observed: any weight at all"].map((name) => {
    const half = element("div", pair);
    say(half, name);
    return half;
  });
  await maskMap(halves[0], result, unpackMap(result.intended), ["should be blocked", "may be open"]);
  await maskMap(halves[1], result, observed, ["weight exactly 0 in every head", "some weight"], observed.marks);
}

async function depthView(box, result) {
  const { layers } = result.attention, uniform = result.measures.attention_if_uniform;
  const crossing = layers.map((each) => mean(each.crossing)), sinks = layers.map((each) => mean(each.sinks));
  say(box, crossing.some(Boolean) ? "The share of attention that lands on other examples, as a mean over each layer's heads."
    : "Exactly 0 in every layer: the share of attention that lands on other examples.");
  const node = await plot(box, [
    { type: "bar", name: "others' content", y: crossing.map((all, i) => Math.max(0, all - sinks[i])), marker: { color: CROSSED } },
    { type: "bar", name: "their first tokens and EOS", y: sinks, marker: { color: PALE } },
    { name: "if uniform", x: [-0.5, layers.length - 0.5], y: [uniform, uniform], mode: "lines", line: { color: INK, dash: "dash", width: 1 } },
  ], { barmode: "stack", showlegend: true, xaxis: { title: "layer", ...layerTicks(layers, 10) },
    yaxis: { title: "share of attention", range: [0, 1], tickformat: ".0%" } });
  makeReadable(node, { label: "The leak by depth", columns: layers.length,
    describe: ({ x }) => `${visible(layers[x].module)}\nmean over heads: ${percent(crossing[x])}\non others' first tokens and EOS: ${percent(sinks[x])}`
      + `\nworst head: ${percent(Math.max(...layers[x].crossing))}\nif uniform: ${percent(uniform)}` });
}

// What stands in for a view that has nothing to draw. Only `isolated` and `differs` show that nothing crosses.
function sayNothingToDraw(box, result, what) {
  const isClean = ["isolated", "differs"].includes(result.verdict);
  say(box, isClean ? "No token moves any other example." : `No ${what} was recorded. That is no all-clear: see the findings above.`);
}

async function distanceView(box, result) {
  const rowOf = (token) => Math.floor(token / result.width), traces = [];
  const followsAnother = (block, i, all) => i && rowOf(all[i - 1].start) === rowOf(block.start) && block.parent !== i - 1;
  const blocks = blocksOf(result).filter(followsAnother), boundary = result.tree ? "fork" : "boundary";
  if (result.attention && blocks.length) {
    const longest = Math.max(...blocks.map((span) => span.end - span.start));
    const at = (values) => range(longest).map((d) => mean(blocks.filter((s) => s.start + d < s.end).map((s) => values[s.start + d])));
    traces.push({ name: "mean attention that crosses", y: at(result.attention.by_token), line: { color: CROSSED } },
      { name: "if uniform", y: at(result.attention.uniform_by_token), line: { color: INK, dash: "dash", width: 1 } });
  }
  if (result.reach) {
    const [reader, source] = result.worst_pair ?? result.measures.worst_pair;
    const shared = pathOf(result, reader).filter((token) => belongsTo(result, token, source)).length;
    const y = result.reach.slice(shared);
    if (y.length) traces.push({ name: inert(`output of ${reader} moved by ${source}`), y, line: { color: DARK, dash: "dot" } });
  }
  if (!traces.length) return sayNothingToDraw(box, result, "leak by distance");
  if (result.attention && blocks.length) say(box, `Attention is the mean over all heads, and over the ${result.tree ? "branches" : "examples"} that follow another in their row.`);
  const columns = Math.max(...traces.map((trace) => trace.y.length));
  const tickvals = range(columns).filter((x) => x % Math.ceil(columns / 8) === 0);
  const node = await plot(box, traces.map((trace) => ({ mode: trace.y.length > 1 ? "lines" : "markers", ...trace })), { showlegend: true,
    xaxis: { title: `tokens past the ${boundary}`, tickvals, ticktext: tickvals.map((x) => String(x + 1)) },
    yaxis: { title: "share", rangemode: "tozero", tickformat: ".2~p" } });
  makeReadable(node, { label: "The leak by distance", columns,
    describe: ({ x }) => [`${x + 1} past the ${boundary}`, ...traces.filter(({ y }) => x < y.length).map(({ name, y }) => `${name}: ${percent(y[x])}`)].join("\n") });
}

const VIEWS = {
  attention: ["Where attention goes", needsAttention(attentionView)],
  influence: ["Who moves whom", influenceView],
  ...(data.results.some((result) => result.side_reach) && { reach: ["Whose picture, audio or source reaches which text", reachView] }),
  heads: ["Every head", needsAttention(headsView)],
  masks: ["The intended mask against the observed one", needsAttention(masksView)],
  depth: ["The leak by depth", needsAttention(depthView)],
  distance: ["The leak by distance from the boundary", distanceView],
  text: ["The examples, shaded by what moves one of them", textView],
};
