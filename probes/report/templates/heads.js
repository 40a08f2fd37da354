// The attention heads: which leak most, where each one's largest leaking weight is, and the grid of them all.

const TOP_HEADS = 5;
const SINK = "“Sink” means that at least 90% of what leaks goes to another example's first token or EOS. Heads put attention "
  + "that they do not need on such attention sinks. It usually carries little of that example's text, but it is still a leak.";

// Every head, with `leaked` the share of its attention that goes where it must not. The largest comes first.
function rankedHeads({ attention }) {
  const heads = attention.layers.flatMap(({ crossing, future, isSink }, layer) =>
    crossing.map((value, head) => ({ layer, head, leaked: value + future[head], isSink: isSink[head] })));
  return heads.sort((a, b) => b.leaked - a.leaked);
}

function headShares(result, layer, head) {
  const { crossing, sinks, future, isSink } = result.attention.layers[layer];
  const lines = [`to other examples: ${percent(crossing[head])}`];
  if (crossing[head]) lines.push(`to their first token or EOS: ${percent(sinks[head])}`);
  lines.push(`to later tokens: ${percent(future[head])}`);
  if (isSink[head]) lines.push("only an attention sink");
  return lines;
}

// Names the head that leaks most, and says if others show the same figure.
function nameTopHead(result) {
  const [top, ...others] = rankedHeads(result);
  const ties = others.filter(({ leaked }) => percent(leaked) === percent(top.leaked)).length;
  const remarks = [top.isSink && "only an attention sink", ties && `tied with ${counted(ties, "other head")}`].filter(Boolean);
  return `The head that leaks most is ${nameHead(result, top.layer, top.head)}, with ${percent(top.leaked)}`
    + (remarks.length ? ` (${remarks.join("; ")}).` : ".");
}

function unpackMap(stored, index = 0) {
  const side = stored.shape.at(-1);
  return { side, step: stored.step, cells: data.maps[stored.data].subarray(index * side * side, (index + 1) * side * side) };
}

// The map of the chosen head, or of all, with `marks`: forbidden cells that are known exactly, the strongest first.
function attentionOf(result, { layer, head }) {
  const { layers, map, heads, strongest } = result.attention;
  const exact = strongest.map(([y, x, weight, layer, head]) => ({ x, y, size: 1, weight, layer, head }));
  if (layers[layer]?.crossing[head] === undefined) return { ...unpackMap(map), marks: exact, isOverall: true, ties: exact.filter(({ weight }) => weight === exact[0].weight).length - 1 };
  const own = unpackMap(heads, layers.slice(0, layer).reduce((sum, each) => sum + each.crossing.length, head));
  const top = layers[layer].strongest ? topMark(layers[layer], layer, head) : darkestCell(own);
  if (!top) return { ...own, marks: [] };
  const isTop = (mark) => mark.x === top.x && mark.y === top.y && top.weight !== undefined;
  const others = exact.filter((mark) => mark.layer === layer && mark.head === head && !isTop(mark));
  const ties = layers[layer].ties?.[head] ?? others.filter(({ weight }) => weight === top.weight).length;
  return { ...own, marks: [top, ...others], ties };
}

function topMark({ strongest }, layer, head) {
  if (!strongest[head]) return null;
  const [y, x, weight] = strongest[head];
  return { x, y, size: 1, weight, layer, head };
}

// For a record that does not keep each head's strongest cell. It has no exact weight.
function darkestCell({ cells, side, step }) {
  const index = cells.indexOf(cells.reduce((most, cell) => Math.max(most, cell)));
  return cells[index] > data.code.crossed ? { x: (index % side) * step, y: Math.floor(index / side) * step, size: step } : null;
}

function topHeads(box, result, view, page) {
  const leaking = rankedHeads(result).filter(({ leaked }) => leaked);
  if (!leaking.length) return;
  const list = element("div", box, "", "top-heads");
  say(list, "The heads with the largest share of leaking attention:");
  const offered = leaking.slice(0, TOP_HEADS);
  // Sinks often fill the top of the list, and hide the heads that read another example's text.
  if (offered.every(({ isSink }) => isSink)) offered.push(...leaking.filter(({ isSink }) => !isSink).slice(0, 2));
  for (const { layer, head, leaked, isSink } of offered) {
    const label = `${nameHead(result, layer, head)}: ${percent(leaked)}${isSink ? " (sink)" : ""}`;
    const choice = button(list, label, () => page.open(box, layer, head));
    choice.ariaPressed = layer === view.layer && head === view.head;
  }
  if (offered.some(({ isSink }) => isSink)) say(list, SINK);
}

async function headsView(box, result, view, page) {
  const { layers } = result.attention;
  const heads = rankedHeads(result);
  const [top] = heads;
  const sinks = heads.filter(({ isSink }) => isSink);
  const columns = Math.max(...layers.map((layer) => layer.crossing.length));
  const shade = (leaked) => (leaked > 0 ? Math.max(FAINTEST, leaked) : leaked);
  const z = layers.map(({ crossing, future }) => range(columns).map((head) => shade(crossing[head] + future[head])));
  say(box, (top.leaked ? nameTopHead(result) : "No head attends across a boundary.")
    + (sinks.length ? ` A dot marks a head whose crossing is only an attention sink (${sinks.length} of ${heads.length}).` : "")
    + " Click a head, or press Enter on it, to see its map.");
  const exists = ({ x, y }) => x < layers[y].crossing.length;
  const dots = { x: sinks.map(({ head }) => head), y: sinks.map(({ layer }) => layer), mode: "markers", marker: { size: 4, color: INK } };
  const node = await plot(box, [heatmap(z, SHARE_SCALE, { zmin: 0, xgap: 1, ygap: 1 }), dots], {
    height: Math.min(520, 110 + 24 * layers.length), plot_bgcolor: "#d5d8dc",
    xaxis: { title: "head", range: [-0.5, columns - 0.5], dtick: Math.ceil(columns / 12) },
    yaxis: { title: "layer", range: [layers.length - 0.5, -0.5], ...layerTicks(layers, 16) },
    shapes: layers[view.layer] ? [outlineOf({ x: view.head, y: view.layer })] : [],
  });
  shareScale(box, "Share of the head's attention that leaks, over all tokens. White is exactly 0.");
  makeReadable(node, { label: "Leaking attention by head", columns, rows: layers.length,
    start: () => (layers[view.layer] ? { x: view.head, y: view.layer, size: 1 } : { x: top.head, y: top.layer, size: 1 }),
    describe: ({ x, y }) => (exists({ x, y }) ? [`${visible(layers[y].module)}, head ${x}`, ...headShares(result, y, x)].join("\n")
      : `${visible(layers[y].module)} has no head ${x}`),
    open: (cell) => exists(cell) && page.open(box, cell.y, cell.x) });
}

function layerTicks(layers, most) {
  const tickvals = range(layers.length).filter((layer) => layer % Math.ceil(layers.length / most) === 0);
  const numbers = layerNumbers(layers);
  return { tickvals, ticktext: tickvals.map((layer) => String(numbers[layer])) };
}
