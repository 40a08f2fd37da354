// Token-by-token maps. The part in view is a square {x, y, size}: its first key, its first query, and its tokens a side.

const RING_RADIUS = 8, DOT_RADIUS = 3;
// Up to this many leaking cells are each marked, since a lone one is too small to notice.
const FEW = 12;

const wholeOf = (result) => ({ x: 0, y: 0, size: result.owner.length });
const middleOf = ({ x, y, size }) => ({ x: x + (size - 1) / 2, y: y + (size - 1) / 2 });
const holds = (square, { x, y }) => x >= square.x && x < square.x + square.size && y >= square.y && y < square.y + square.size;
const overlaps = (a, b) => a.x < b.x + b.size && b.x < a.x + a.size && a.y < b.y + b.size && b.y < a.y + a.size;

// The square of that size around a point, moved so that it lies inside the map.
function squareAround(result, { x, y }, wanted) {
  const total = result.owner.length, size = clamp(Math.round(wanted), Math.min(4, total), total);
  const first = (at) => clamp(Math.round(at - (size - 1) / 2), 0, total - size);
  return { x: first(x), y: first(y), size };
}

// The branches of a tree, less any whose label would touch the one before.
function branchTicks({ tree, owner }) {
  const tickvals = [], ticktext = [];
  for (const { start, end, label } of tree) {
    const middle = (start + end - 1) / 2;
    if (tickvals.length && middle - tickvals.at(-1) < owner.length / 22) continue;
    tickvals.push(middle);
    ticktext.push(label);
  }
  return { tickvals, ticktext };
}

function exampleTicks(result, first, size, most) {
  if (result.tree) return branchTicks(result);
  const inView = spans(result.owner.slice(first, first + size));
  const wide = inView.filter(({ start, end }) => end - start >= size / most / 2);
  const named = wide.length > 1 && wide.length <= most ? wide : inView.filter((_, i) => i % Math.ceil(inView.length / most) === 0);
  return { tickvals: named.map((s) => first + (s.start + s.end - 1) / 2), ticktext: named.map((s) => String(s.example)) };
}

// A zoomed axis names each token by its text where there is room, and else some tokens by their place.
function tokenTicks(result, first, size, most) {
  const every = Math.ceil(size / most) > 1 ? Math.ceil(2 * size / most) : 1;
  const tickvals = range(Math.ceil(size / every)).map((index) => first + index * every);
  const name = (token) => {
    const text = [...visible(result.tokens[token].replace(/^ +(?=.)/, "")).replaceAll(" ", "␣")];
    return every > 1 || !hasText(result) ? token % result.width : inert(text.length > 9 ? `${text.slice(0, 8).join("")}…` : text.join(""));
  };
  return { tickvals, ticktext: tickvals.map((token) => `${name(token)} · ${labelAt(result, token) || "pad"}`) };
}

function axesFor(result, square, pixels) {
  const { size } = square, isWhole = size === result.owner.length, changes = {};
  for (const [axis, role] of [["x", "key"], ["y", "query"]]) {
    const first = square[axis], ends = [first - 0.5, first + size - 0.5];
    const ticks = isWhole ? exampleTicks(result, first, size, 10) : tokenTicks(result, first, size, Math.max(17, (pixels - 110) / 13));
    const given = { ...ticks, range: axis === "x" ? ends : ends.reverse(), tickangle: axis === "x" && (result.tree || !isWhole) ? -90 : 0,
      "title.text": isWhole ? `${role} tokens, by example` : `${role} token · its example` };
    for (const [key, value] of Object.entries(given)) changes[`${axis}axis.${key}`] = value;
  }
  return changes;
}

// The worst pair, as the finding names it. Nothing else on the page is called the worst.
const ringOf = ({ worst }) => worst && { x: worst.key, y: worst.query, size: 1, shape: "ring" };

// A mark's `shape` is "ring", "diamond" or "dot". The dots' trace comes first.
function markTraces(marks) {
  const trace = (shape, marker) => {
    const middles = marks.filter((mark) => mark.shape === shape).map(middleOf);
    return { x: middles.map(({ x }) => x), y: middles.map(({ y }) => y), mode: "markers", cliponaxis: false, name: shape, marker };
  };
  const outlined = (shape, symbol) => [["white", 5], [INK, 2]].map(([color, width]) =>
    trace(shape, { symbol, size: 2 * RING_RADIUS - 2, color, line: { width } }));
  const dots = trace("dot", { size: 2 * DOT_RADIUS, color: INK, line: { color: "white", width: 1 } });
  return [dots, ...outlined("diamond", "diamond-open"), ...outlined("ring", "circle-open")];
}

async function drawMap(parent, result, { cells, side, step }, marks, shade) {
  const blocks = blocksOf(result), height = squareHeight(parent), whole = wholeOf(result);
  // Each is [left, right, top, bottom].
  const rectangles = result.outlines ?? blocks.map(({ start, end }) => [start, end, start, end]);
  const outline = (corners) => rectangles.flatMap((edges) => [...corners.map((edge) => edges[edge] - 0.5), null]);
  const signed = (cell) => (cell ? (cell > data.code.crossed ? 1 : -1) * shade(cell % data.code.crossed) : null);
  const z = range(side).map((row) => Array.from(cells.subarray(row * side, (row + 1) * side), signed));
  const ticks = exampleTicks(result, 0, whole.size, 10), ends = [-0.5, whole.size - 0.5];
  const layout = { height, shapes: filledBars(result, ["x", "y"]),
    ...squareAxes({ title: "key tokens, by example", range: ends, ...ticks },
      { title: "query tokens, by example", range: [...ends].reverse(), ...ticks }) };
  return plot(parent, [
    heatmap(z, MAP_SCALE, { x0: (step - 1) / 2, y0: (step - 1) / 2, dx: step, dy: step }),
    { x: outline([0, 1, 1, 0, 0]), y: outline([2, 2, 3, 3, 2]), mode: "lines", line: { color: INK, width: blocks.length > 16 ? 0.5 : 1.5 } },
    ...markTraces(marks),
    ...(result.tree ? treeTraces(result) : []),
  ], result.tree ? withTree(result, layout) : layout);
}

// The nearest of `marks` that a point is on. A ring or a diamond comes before a dot, however many cells it covers.
function markAt(node, point, marks) {
  const [left, top] = toPixels(node, point.x, point.y);
  const distance = (mark) => {
    const [x, y] = toPixels(node, middleOf(mark).x, middleOf(mark).y);
    return Math.hypot(x - left, y - top);
  };
  const nearestFirst = marks.toSorted((a, b) => distance(a) - distance(b));
  return nearestFirst.find((mark) => mark.shape !== "dot" && distance(mark) <= RING_RADIUS + 2)
    ?? nearestFirst.find((mark) => distance(mark) <= DOT_RADIUS + 2);
}

const cellValue = ({ cells, side, step }, { x, y }) => cells[Math.floor(y / step) * side + Math.floor(x / step)];
const namePair = (result, { x, y, size }) => `${nameTokens(result, y, size)}\nattends to ${nameTokens(result, x, size)}`;

// A shrunken cell may hold several kinds of pair, and then the map does not say which of them leaked.
function faultOf(result, { x, y, size }) {
  const owners = (first) => new Set(result.owner.slice(first, first + size));
  const isOneBlock = (first) => owners(first).size === 1 && labelAt(result, first) === labelAt(result, Math.min(first + size, result.owner.length) - 1);
  if (isOneBlock(x) && isOneBlock(y)) return nameFault(result, y, x);
  return result.attention.layers.some((layer) => layer.future.some(Boolean)) || owners(x).has(0) ? "where it should be masked" : "across a boundary";
}

// The rows of padding are left blank in every map, whatever the model did there.
const isPadding = (result, { y, size }) => !result.owner.slice(y, y + size).some(Boolean);

// A map of which cells are 0 and which are not. `words` say so, in that order.
async function maskMap(parent, result, map, words, exact = []) {
  const marks = exact.length <= FEW ? exact.map((mark) => ({ ...mark, shape: "dot" })) : [];
  if (result.worst) marks.unshift(ringOf(result));
  const node = await drawMap(parent, result, map, marks, () => FULL_COLOUR), total = result.owner.length;
  makeReadable(node, { label: "A mask", columns: total, rows: total, step: map.step, start: () => marks[0],
    snap: (point) => markAt(node, point, marks),
    describe: (cell) => {
      const value = cellValue(map, cell), said = value ? words[1] + (cell.size > 1 ? " for at least one pair" : "") : words[0];
      if (isPadding(result, cell)) return `${namePair(result, cell)}\nattention from padding does not count`;
      return `${namePair(result, cell)}\n${said}${value > data.code.crossed ? `, ${faultOf(result, cell)}` : ""}`;
    } });
}
