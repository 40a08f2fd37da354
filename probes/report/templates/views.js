// Each view draws one result into `box`. `view` is what the address holds, and `page` has the ways to change it.

const UNIFORM = "if spread evenly, ignoring boundaries";

const needsAttention = (draw) => (box, result, ...rest) =>
  result.attention ? draw(box, result, ...rest) : say(box, "No attention layer over these tokens was found in this model.");

function overallAttention(result) {
  const heads = rankedHeads(result);
  if (!heads[0].leaked) {
    const isElsewhere = result.verdict === "leaks" && "worst_pair" in result.measures;
    return `In all ${heads.length} heads, the attention across boundaries is exactly 0.`
      + (isElsewhere ? " Yet the examples affect each other, so the leak is outside these attention weights." : "");
  }
  return `Over all ${heads.length} heads, ${percent(mean(heads.map((head) => head.leaked)))} of attention leaks: `
    + `it goes to another example or a later token. It should be 0. ${nameTopHead(result)}`;
}

async function attentionView(box, result, view, page) {
  const map = attentionOf(result, view), { layer, head } = view;
  if (!map.isOverall) {
    const { module } = result.attention.layers[layer];
    say(box, `${visible(module)}, head ${head}. Its attention ${headShares(result, layer, head).join("; ")}.`);
  } else {
    say(box, (layer < 0 ? "" : "This result has no such head. ") + overallAttention(result));
  }
  await attentionMap(box, result, map, view, page);
  topHeads(box, result, view, page);
}

async function influenceView(box, result) {
  const { examples, matrix, quantity, contains, limit } = result.influence;
  const places = range(examples.length);
  const what = quantity === "loss" ? "loss per token" : "output (a fixed random projection of it)";
  const isOwn = (reader, source) => (contains ? contains[reader][source] : reader === source);
  const crossed = matrix.map((row, y) => row.map((value, x) => (value && !isOwn(y, x) ? signedShade(value / limit) : null)));
  const own = matrix.map((row, y) => row.map((value, x) => (value && isOwn(y, x) ? 0 : null)));
  const label = (value) => (!value ? "0" : (value > 0 ? "+" : "") + (Math.abs(value) < 0.005 ? value.toExponential(0) : value.toFixed(2)));
  const ink = (x, y) => (!matrix[y][x] ? GREY : Math.abs(crossed[y][x]) > 0.7 ? "white" : INK);
  const ticks = { tickvals: places, ticktext: examples.map((example) => inert(String(example))) }, ends = [-0.5, examples.length - 0.5];
  const count = new Set(result.tree?.flatMap((branch) => branch.examples) ?? result.owner.filter(Boolean)).size;
  const worst = { x: examples.indexOf(result.worst?.source), y: examples.indexOf(result.worst?.reader), size: 1 };
  const hasWorst = worst.x >= 0 && worst.y >= 0;
  say(box, `One example's ${result.tree ? "last branch is" : "tokens are"} swapped for other tokens, and each example's ${what} is measured again. `
    + `Only the grey cells should change: there the swapped tokens are the example's own.`
    + (hasWorst ? " The outline marks the two examples of the worst pair, which need not have the largest number here." : "")
    + (count > examples.length ? ` This was measured for ${examples.length} of the ${count} examples.` : ""));
  const node = await plot(box, [heatmap(crossed, SIGNED_SCALE), heatmap(own, [[0, EXPECTED], [1, EXPECTED]])], {
    height: squareHeight(box),
    ...squareAxes({ title: "example whose tokens are swapped", ...ticks, range: ends },
      { title: "example that is measured", ...ticks, range: [...ends].reverse() }),
    shapes: hasWorst ? [outlineOf(worst)] : [],
    annotations: places.flatMap((y) => places.map((x) => ({ x, y, text: label(matrix[y][x]), showarrow: false,
      font: { size: examples.length > 5 ? 10 : 14, color: ink(x, y) } }))),
  });
  signedScale(box, limit, quantity === "loss" ? "Change in loss per token. Orange: it rises, so the original tokens were helping. Purple: it falls."
    : "Change in the output. Only its size matters.");
  const describe = ({ x, y }) => {
    const value = matrix[y][x];
    const change = value ? `${value > 0 ? "rises" : "falls"} by ${Math.abs(value)}` : "changes by exactly 0";
    return `With example ${examples[x]}'s tokens swapped,\nexample ${examples[y]}'s ${what} ${change}`;
  };
  makeReadable(node, { label: "Which example affects which", columns: examples.length, rows: examples.length, describe,
    start: () => (hasWorst ? worst : null) });
}

async function reachView(box, result) {
  if (!result.side_reach) return say(box, "No image, audio or encoder input was swapped for this result.");
  const { what, owners, moved } = result.side_reach, blocks = spans(result.owner), total = result.owner.length;
  const z = moved.map((row, i) => row.map((v, t) => (!v ? null : result.owner[t] === owners[i] ? -logShade(v) : logShade(v))));
  say(box, `One example's ${what} is swapped for another. Only that example's outputs should change.`
    + (result.filled ? " Green bars mark image or audio tokens." : ""));
  const node = await plot(box, [heatmap(z, MAP_SCALE)], {
    height: 110 + 40 * owners.length,
    shapes: [...filledBars(result, ["x"]), ...blocks.slice(1).map(({ start }) => (
      { type: "line", x0: start - 0.5, x1: start - 0.5, yref: "y domain", y0: 0, y1: 1, line: { color: INK, width: 1.5 } }))],
    xaxis: { title: "tokens, by example", mirror: true, ...exampleTicks(result, 0, total, 16) },
    yaxis: { title: `${inert(what)} of example`, mirror: true, range: [owners.length - 0.5, -0.5],
      tickvals: range(owners.length), ticktext: owners.map((owner) => inert(String(owner))) },
  });
  logScale(box, "Relative change in the token's output. White is exactly 0.");
  makeReadable(node, { label: "Which tokens change", columns: total, rows: owners.length,
    describe: ({ x, y }) => `${nameTokens(result, x)}\n`
      + (result.owner[x] ? `its output changes by ${percent(moved[y][x])} when the ${what} of example ${owners[y]} is swapped` : "padding does not count") });
}

async function masksView(box, result) {
  const pair = element("div", box, "", "pair"), observed = attentionOf(result, { layer: -1 });
  const halves = ["Intended", "Observed"].map((name) => {
    const half = element("div", pair);
    say(half, name);
    return half;
  });
  await maskMap(halves[0], result, unpackMap(result.intended), ["should be masked", "is allowed"]);
  await maskMap(halves[1], result, observed, ["weight exactly 0 in every head", "some weight"], observed.marks);
  colourKey(box, [[OWN, "allowed"], [CROSSED, "should be masked, and is not"], ["white", "masked: exactly 0"]]);
  const [largest] = observed.marks;
  say(box, "Colour here says only that a weight is not 0, however small."
    + (largest ? ` The largest weight that should be masked is ${largest.weight}.` : ""));
}

async function depthView(box, result) {
  const { layers } = result.attention, uniform = result.measures.attention_if_uniform;
  const crossing = layers.map((each) => mean(each.crossing)), sinks = layers.map((each) => mean(each.sinks));
  say(box, crossing.some(Boolean) ? "The share of attention that goes to other examples, as a mean over each layer's heads."
    : "Exactly 0 in every layer: the share of attention that goes to other examples.");
  const node = await plot(box, [
    { type: "bar", name: "to the rest of their tokens", y: crossing.map((all, i) => Math.max(0, all - sinks[i])), marker: { color: CROSSED } },
    { type: "bar", name: "to sinks: their first token or EOS", y: sinks, marker: { color: STOPS.crossed[2] } },
    { name: UNIFORM, x: [-0.5, layers.length - 0.5], y: [uniform, uniform], mode: "lines", line: { color: INK, dash: "dash", width: 1 } },
  ], { barmode: "stack", showlegend: true, xaxis: { title: "layer", ...layerTicks(layers, 10) },
    yaxis: { title: "share of attention", range: [0, 1], tickformat: ".0%" } });
  makeReadable(node, { label: "Leaking attention by layer", columns: layers.length,
    describe: ({ x }) => `${visible(layers[x].module)}\nmean over heads: ${percent(crossing[x])}\nto sinks (their first token or EOS): ${percent(sinks[x])}`
      + `\nlargest of any head: ${percent(Math.max(...layers[x].crossing))}\n${UNIFORM}: ${percent(uniform)}` });
}

// What stands in for a view that has nothing to draw. Only `isolated` and `differs` show that nothing crosses.
function sayNothingToDraw(box, result, what) {
  const isClean = ["isolated", "differs"].includes(result.verdict);
  say(box, isClean ? "No token affects any other example." : `No ${what} was recorded. That does not mean that there is none: see the findings above.`);
}

async function distanceView(box, result) {
  const rowOf = (token) => Math.floor(token / result.width), traces = [];
  const followsAnother = (block, i, all) => i && rowOf(all[i - 1].start) === rowOf(block.start) && block.parent !== i - 1;
  const blocks = blocksOf(result).filter(followsAnother), boundary = result.tree ? "fork" : "boundary";
  if (result.attention && blocks.length) {
    const longest = Math.max(...blocks.map((span) => span.end - span.start));
    const at = (values) => range(longest).map((d) => mean(blocks.filter((s) => s.start + d < s.end).map((s) => values[s.start + d])));
    traces.push({ name: "attention to other examples", y: at(result.attention.by_token), line: { color: CROSSED } },
      { name: UNIFORM, y: at(result.attention.uniform_by_token), line: { color: INK, dash: "dash", width: 1 } });
  }
  if (result.reach && result.worst) {
    const { reader, source } = result.worst;
    const shared = pathOf(result, reader).filter((token) => belongsTo(result, token, source)).length;
    const y = result.reach.slice(shared);
    if (y.length) traces.push({ name: inert(`change in example ${reader}'s output when example ${source} is swapped`), y, line: { color: STOPS.crossed.at(-1), dash: "dot" } });
  }
  if (!traces.length) return sayNothingToDraw(box, result, "leak by distance");
  if (result.attention && blocks.length) say(box, `Attention is the mean over all heads, and over the ${result.tree ? "branches" : "examples"} that follow another in their row.`);
  const columns = Math.max(...traces.map((trace) => trace.y.length));
  const tickvals = range(columns).filter((x) => x % Math.ceil(columns / 8) === 0);
  const node = await plot(box, traces.map((trace) => ({ mode: trace.y.length > 1 ? "lines" : "markers", ...trace })), { showlegend: true, height: 320,
    xaxis: { title: `tokens after the ${boundary}`, tickvals, ticktext: tickvals.map((x) => String(x + 1)) },
    yaxis: { title: "share", rangemode: "tozero", tickformat: ".2~p" } });
  makeReadable(node, { label: "The leak by distance", columns,
    describe: ({ x }) => [`${counted(x + 1, "token")} after the ${boundary}`, ...traces.filter(({ y }) => x < y.length).map(({ name, y }) => `${name}: ${percent(y[x])}`)].join("\n") });
}

const VIEWS = {
  attention: ["Where attention goes", needsAttention(attentionView)],
  influence: ["Which example affects which", influenceView],
  ...(data.results.some((result) => result.side_reach) && { reach: ["Which tokens an image, audio clip or encoder input affects", reachView] }),
  heads: ["Leaking attention by head", needsAttention(headsView)],
  masks: ["The attention mask: intended and observed", needsAttention(masksView)],
  depth: ["Leaking attention by layer", needsAttention(depthView)],
  distance: ["How far into an example the leak reaches", distanceView],
  text: ["Which tokens an example depends on", textView],
};
