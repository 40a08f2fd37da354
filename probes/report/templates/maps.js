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
  for (const [axis, role] of [["x", "being read"], ["y", "reading"]]) {
    const first = square[axis], ends = [first - 0.5, first + size - 0.5];
    const ticks = isWhole ? exampleTicks(result, first, size, 10) : tokenTicks(result, first, size, Math.max(17, (pixels - 110) / 13));
    const given = { ...ticks, range: axis === "x" ? ends : ends.reverse(), tickangle: axis === "x" && (result.tree || !isWhole) ? -90 : 0,
      "title.text": isWhole ? `example ${role}` : `token ${role} · its example` };
    for (const [key, value] of Object.entries(given)) changes[`${axis}axis.${key}`] = value;
  }
  return changes;
}

function markTraces(marks) {
  const trace = (cells, marker) => ({ x: cells.map((cell) => middleOf(cell).x), y: cells.map((cell) => middleOf(cell).y),
    mode: "markers", cliponaxis: false, marker });
  const ring = (color, width) => trace(marks.slice(0, 1), { symbol: "circle-open", size: 2 * RING_RADIUS - 2, color, line: { width } });
  return [trace(marks.slice(1), { size: 2 * DOT_RADIUS, color: INK, line: { color: "white", width: 1 } }), ring("white", 5), ring(INK, 2)];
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
    ...squareAxes({ range: ends, ...ticks }, { range: [...ends].reverse(), ...ticks }) };
  return plot(parent, [
    heatmap(z, { x0: (step - 1) / 2, y0: (step - 1) / 2, dx: step, dy: step }),
    { x: outline([0, 1, 1, 0, 0]), y: outline([2, 2, 3, 3, 2]), mode: "lines", line: { color: INK, width: blocks.length > 16 ? 0.5 : 1.5 } },
    ...markTraces(marks),
    ...(result.tree ? treeTraces(result) : []),
  ], result.tree ? withTree(result, layout) : layout);
}

// The nearest of `marks` that a point is on. The ring comes first, however many cells it covers.
function markAt(node, point, marks) {
  const [left, top] = toPixels(node, point.x, point.y);
  const distances = marks.map(middleOf).map(({ x, y }) => toPixels(node, x, y)).map(([x, y]) => Math.hypot(x - left, y - top));
  if (marks[0]?.isRing && distances[0] <= RING_RADIUS + 2) return marks[0];
  const nearest = Math.min(...distances);
  return nearest <= DOT_RADIUS + 2 ? marks[distances.indexOf(nearest)] : null;
}

const cellValue = ({ cells, side, step }, { x, y }) => cells[Math.floor(y / step) * side + Math.floor(x / step)];
const namePair = (result, { x, y, size }) => `${nameTokens(result, y, size)}\nreads ${nameTokens(result, x, size)}`;

// A shrunken cell may hold several kinds of pair, and then the map does not say which of them leaked.
function faultOf(result, { x, y, size }) {
  const owners = (first) => new Set(result.owner.slice(first, first + size));
  const isOneBlock = (first) => owners(first).size === 1 && labelAt(result, first) === labelAt(result, Math.min(first + size, result.owner.length) - 1);
  if (isOneBlock(x) && isOneBlock(y)) return nameFault(result, y, x);
  return result.attention.layers.some((layer) => layer.future.some(Boolean)) || owners(x).has(0) ? "where none should be" : "across a boundary";
}

// The rows of padding are left blank in every map, whatever the model did there.
const isPadding = (result, { y, size }) => !result.owner.slice(y, y + size).some(Boolean);

function describeWeight(result, map, cell) {
  const { levels, crossed, perDecade } = data.code, value = cellValue(map, cell), level = value % crossed;
  if (isPadding(result, cell)) return `${namePair(result, cell)}\nwhat padding reads is not measured`;
  const about = `about ${(10 ** ((level - levels) / perDecade)).toPrecision(2)}${level === 1 ? " or less" : ""}`;
  const exact = cell.size === 1 && (cell.weight ? cell : map.marks.find((mark) => mark.weight && mark.x === cell.x && mark.y === cell.y));
  const fault = value > crossed ? `, ${faultOf(result, cell)}` : "", lines = [namePair(result, cell)];
  if (exact) lines.push(`weight ${exact.weight} at ${nameHead(result, exact.layer, exact.head)}${fault}`);
  else if (!value) lines.push("weight exactly 0");
  else lines.push(`${cell.size > 1 ? "largest " : ""}${map.isOverall ? "mean " : ""}weight ${about}${fault}`);
  if (exact && map.isOverall && map.step === 1) lines.push(`mean weight ${about}`);
  return lines.join("\n");
}

function zoomByDrag(node, result, zoomTo) {
  let from = null;
  const isDrag = (event) => from && Math.hypot(event.clientX - from.clientX, event.clientY - from.clientY) > 6;
  node.addEventListener("pointerdown", (event) => {
    from = event.pointerType === "mouse" && event.button === 0 && pointOf(node, event).inside ? event : null;
    if (from) node.setPointerCapture(event.pointerId);
  });
  node.addEventListener("pointermove", (event) => {
    if (!isDrag(event)) return;
    stopReading();
    drawFrame(node, ...[from, event].map((each) => pointOf(node, each)).map(({ x, y }) => [x, y]));
  });
  node.addEventListener("pointerup", (event) => {
    if (isDrag(event)) {
      const [a, b] = [from, event].map((each) => pointOf(node, each)).map(({ x, y }) => ({ x: Math.round(x), y: Math.round(y) }));
      zoomTo(squareAround(result, { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 }, Math.max(Math.abs(a.x - b.x), Math.abs(a.y - b.y)) + 1));
    }
    from = null;
  });
  node.addEventListener("pointercancel", () => (from = null));
  node.addEventListener("dblclick", () => zoomTo(null));
}

// The zoom is null for all, a square, or "strongest". A map with no leak then shows the place that its neighbour does.
function squareFor(result, map, zoom, neighbour) {
  if (zoom !== "strongest") return zoom ? squareAround(result, middleOf(zoom), zoom.size) : wholeOf(result);
  const top = map.marks[0] ?? neighbour?.marks[0];
  if (!top) return wholeOf(result);
  return squareAround(result, middleOf(top), Math.min(map.step > 1 ? Math.max(17, 5 * map.step) : 17, result.owner.length * 0.6));
}

function sayRing(parent, result, map) {
  const [top] = map.marks, said = describeWeight(result, map, top).split("\n");
  const what = top.weight ? `the strongest leak of ${map.isOverall ? "any" : "this"} head`
    : "a darkest leaking cell (this record does not tell apart weights within 26% of each other)";
  say(parent, `The ring marks ${what}: ${said[0]} ${said[1]}; ${said[2]}.`).classList.add("ring");
}

// Draws a map from `attentionOf`. The node's `follow` moves it to the zoom that the view then holds.
async function attentionMap(parent, result, map, view, page) {
  const marks = map.marks.map((mark, index) => ({ ...mark, isRing: index === 0 })), { levels } = data.code;
  const node = await drawMap(parent, result, map, marks, (level) => Math.max(0.02, (level - 21) / (levels - 21)));
  const total = result.owner.length, isSparse = map.cells.filter((cell) => cell > data.code.crossed).length <= FEW;
  let square = wholeOf(result), hasDots = true;
  const marksInView = () => marks.filter((mark) => (mark.isRing || hasDots) && holds(square, middleOf(mark)));
  const zoomBy = (factor) => page.zoom(squareAround(result, middleOf(reader.cell ?? marksInView()[0] ?? square), square.size * factor));
  const reader = makeReadable(node, { label: "Attention, token by token", columns: total, rows: total, step: map.step,
    describe: (cell) => describeWeight(result, map, cell),
    start: () => marksInView()[0] ?? { x: square.x - square.x % map.step, y: square.y - square.y % map.step, size: map.step },
    snap: (point) => markAt(node, point, marksInView()),
    reveal: (cell) => overlaps(square, cell) || page.zoom(squareAround(result, middleOf(cell), square.size)) });
  zoomByDrag(node, result, page.zoom);
  node.addEventListener("keydown", async (event) => {
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (!factor || event.ctrlKey || event.metaKey) return;
    await zoomBy(factor);
    if (reader.cell) reader.read(reader.cell);
  });
  node.follow = async () => {
    square = squareFor(result, map, view.zoom, page.neighbourOf(result));
    hasDots = isSparse || (map.step > 1 && square.size < total / 2);
    if (reader.cell && !overlaps(square, reader.cell)) reader.cell = null;
    await Plotly.update(node, { visible: hasDots }, axesFor(result, square, node.layout.height), [2]);
  };
  await node.follow();

  if (marks.length) button(parent, "Zoom to the strongest leak", () => page.zoom("strongest"));
  button(parent, "Zoom in", () => zoomBy(0.5));
  button(parent, "Show all", () => page.zoom(null));
  if (marks.length) sayRing(parent, result, map);
  if (result.tree) say(parent, "On the left is the tree, with each branch beside its rows. The outlines are what a branch may read: itself and its ancestors.");
  if (result.filled) say(parent, "Green bars mark image or audio tokens.");
  if (map.step > 1) say(parent, `Each cell is the largest of ${map.step} × ${map.step} tokens; a leak always wins.`);
  if (marks.length > 1 && (isSparse || map.step > 1)) say(parent, `${isSparse ? "Dots" : "In a zoom, dots"} mark other strong leaks at their exact tokens.`);
}

// A map of which cells are 0 and which are not. `words` say so, in that order.
async function maskMap(parent, result, map, words, exact = []) {
  const marks = exact.length <= FEW ? exact.map((mark, index) => ({ ...mark, isRing: index === 0 })) : [];
  const node = await drawMap(parent, result, map, marks, () => 0.5), total = result.owner.length;
  makeReadable(node, { label: "A mask", columns: total, rows: total, step: map.step, start: () => marks[0],
    snap: (point) => markAt(node, point, marks),
    describe: (cell) => {
      const value = cellValue(map, cell), said = value ? words[1] + (cell.size > 1 ? " for at least one pair" : "") : words[0];
      if (isPadding(result, cell)) return `${namePair(result, cell)}\nwhat padding reads does not count`;
      return `${namePair(result, cell)}\n${said}${value > data.code.crossed ? `, ${faultOf(result, cell)}` : ""}`;
    } });
}
