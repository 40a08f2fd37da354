// The attention heads: which are worst, where each one's strongest leak is, and the grid of them all.

const WORST_HEADS = 5;

// Every head, with `leaked` the share of its attention that goes where it must not. The worst comes first.
function rankedHeads({ attention }) {
  const heads = attention.layers.flatMap(({ crossing, future }, layer) =>
    crossing.map((value, head) => ({ layer, head, leaked: value + future[head] })));
  return heads.sort((a, b) => b.leaked - a.leaked);
}

function headShares(result, layer, head) {
  const { crossing, sinks, future } = result.attention.layers[layer];
  return [`crosses a boundary: ${percent(crossing[head])}`, `on others' first tokens and EOS: ${percent(sinks[head])}`,
    `sees the future: ${percent(future[head])}`];
}

function unpackMap(stored, index = 0) {
  const side = stored.shape.at(-1);
  return { side, step: stored.step, cells: data.maps[stored.data].subarray(index * side * side, (index + 1) * side * side) };
}

// The map of the chosen head, or of all, with `marks`: forbidden cells that are known exactly, the strongest first.
function attentionOf(result, { layer, head }) {
  const { layers, map, heads, strongest } = result.attention;
  const exact = strongest.map(([y, x, weight, layer, head]) => ({ x, y, size: 1, weight, layer, head }));
  if (layers[layer]?.crossing[head] === undefined) return { ...unpackMap(map), marks: exact, isOverall: true };
  const own = unpackMap(heads, layers.slice(0, layer).reduce((sum, each) => sum + each.crossing.length, head));
  const top = layers[layer].strongest ? topMark(layers[layer], layer, head) : darkestCell(own);
  if (!top) return { ...own, marks: [] };
  const isTop = (mark) => mark.x === top.x && mark.y === top.y && top.weight !== undefined;
  return { ...own, marks: [top, ...exact.filter((mark) => mark.layer === layer && mark.head === head && !isTop(mark))] };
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

function worstHeads(box, result, view, page) {
  const worst = rankedHeads(result).filter(({ leaked }) => leaked).slice(0, WORST_HEADS);
  if (!worst.length) return;
  const list = element("div", box, "", "worst");
  say(list, "The worst heads, by the share of their attention that leaks. Every token counts, also those with no example before them.");
  for (const { layer, head, leaked } of worst) {
    const choice = button(list, `${nameHead(result, layer, head)}: ${percent(leaked)}`, () => page.open(box, layer, head));
    choice.ariaPressed = layer === view.layer && head === view.head;
  }
}

async function headsView(box, result, view, page) {
  const { layers } = result.attention, [worst] = rankedHeads(result);
  const columns = Math.max(...layers.map((each) => each.crossing.length));
  const shade = (leaked) => (leaked === 0 ? 0 : leaked ? 0.02 + 0.98 * leaked / worst.leaked : null);
  const z = layers.map(({ crossing, future }) => range(columns).map((head) => shade(crossing[head] + future[head])));
  say(box, (worst.leaked ? `Darkest: ${nameHead(result, worst.layer, worst.head)}, where ${percent(worst.leaked)} of attention leaks.`
    : "No head attends across a boundary.") + " Click a head, or press Enter on it, to open it.");
  const exists = ({ x, y }) => x < layers[y].crossing.length;
  const node = await plot(box, [heatmap(z, { zmin: 0, xgap: 1, ygap: 1,
    colorscale: [[0, "white"], [0.01, "white"], [0.02, PALE], [0.5, CROSSED], [1, DARK]] })], {
    height: Math.min(520, 110 + 24 * layers.length), plot_bgcolor: "#d5d8dc",
    xaxis: { title: "head", dtick: Math.ceil(columns / 12) },
    yaxis: { title: "layer", range: [layers.length - 0.5, -0.5], ...layerTicks(layers, 16) },
    shapes: layers[view.layer] ? [{ type: "rect", x0: view.head - 0.5, x1: view.head + 0.5,
      y0: view.layer - 0.5, y1: view.layer + 0.5, line: { color: INK, width: 2 } }] : [],
  });
  makeReadable(node, { label: "The leak of every head", columns, rows: layers.length,
    start: () => (layers[view.layer] ? { x: view.head, y: view.layer, size: 1 } : { x: worst.head, y: worst.layer, size: 1 }),
    describe: ({ x, y }) => (exists({ x, y }) ? [`${visible(layers[y].module)}, head ${x}`, ...headShares(result, y, x)].join("\n")
      : `${visible(layers[y].module)} has no head ${x}`),
    open: (cell) => exists(cell) && page.open(box, cell.y, cell.x) });
}

function layerTicks(layers, most) {
  const tickvals = range(layers.length).filter((layer) => layer % Math.ceil(layers.length / most) === 0);
  const numbers = layerNumbers(layers);
  return { tickvals, ticktext: tickvals.map((layer) => String(numbers[layer])) };
}
