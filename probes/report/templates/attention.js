// The attention map: its marks, its zoom, and the words for a cell.

// The map over all heads marks the worst pair. A head's own map also marks its largest leaking weight, with a diamond,
// and so does any map of a result that names no pair. The first mark is the one to zoom to.
function marksOf(result, map) {
  const hasDiamond = !map.isOverall || !result.worst;
  const marks = map.marks.map((mark, index) => ({ ...mark, shape: hasDiamond && index === 0 ? "diamond" : "dot" }));
  if (result.worst) marks.splice(marks[0]?.shape === "diamond" ? 1 : 0, 0, ringOf(result));
  return marks;
}

const isWorst = ({ worst }, { x, y, size }) => size === 1 && x === worst?.key && y === worst?.query;

function describeWeight(result, map, cell) {
  const lines = [namePair(result, cell)];
  if (isPadding(result, cell)) return `${lines[0]}\nattention from padding is not measured`;
  const { levels, crossed, perDecade } = data.code;
  const value = cellValue(map, cell);
  const level = value % crossed;
  const about = `about ${(10 ** ((level - levels) / perDecade)).toPrecision(2)}${level === 1 ? " or less" : ""}`;
  const exact = cell.size === 1 && map.marks.find((mark) => mark.weight && mark.x === cell.x && mark.y === cell.y);
  const fault = value > crossed ? `, ${faultOf(result, cell)}` : "";
  const kind = map.isOverall ? "mean weight" : "weight";
  if (exact) lines.push(`weight ${exact.weight} at ${nameHead(result, exact.layer, exact.head)}${fault}`);
  else if (!value) lines.push("weight exactly 0");
  else if (map.step > 1) lines.push(`largest ${kind} in this cell: ${about}${fault}`);
  else lines.push(`${kind} ${about}${fault}`);
  if (exact && map.isOverall && map.step === 1) lines.push(`mean weight ${about}`);
  if (isWorst(result, cell)) lines.push("the worst pair");
  return lines.join("\n");
}

function sayRing(parent, result, map) {
  const { query, key, ties } = result.worst;
  let text = `○ The worst pair, as in the finding above: ${nameTokens(result, query)} depends on ${nameTokens(result, key)}. `
    + "It is found by measuring outputs and gradients, so it need not be the darkest cell.";
  if (ties) text += ` It is tied: ${counted(ties, "other token")} of that example ${ties === 1 ? "changes" : "change"} as much.`;
  if (!cellValue(map, ringOf(result))) text += " The attention there is exactly 0, so the effect takes another path.";
  say(parent, text).classList.add("ring");
}

function sayDiamond(parent, result, map) {
  const [top] = map.marks;
  const [query, key, weight] = describeWeight(result, map, top).split("\n");
  const what = top.weight ? `The largest leaking weight of ${map.isOverall ? "any" : "this"} head`
    : "One of the darkest leaking cells (this record does not tell apart weights within 26% of each other)";
  const tie = map.ties > 0 ? ` It is tied with at least ${counted(map.ties, "other cell")}.` : "";
  say(parent, `◇ ${what}: ${query} ${key}; ${weight}.${tie}`).classList.add("diamond");
}

// The square around a result's first mark, or null if it has none.
function squareAtMark(result, view) {
  const map = result?.attention && attentionOf(result, view);
  const top = map && marksOf(result, map)[0];
  if (!top) return null;
  return squareAround(result, middleOf(top), Math.min(Math.max(17, 5 * map.step), result.owner.length * 0.6));
}

// The zoom is null for all, a square, or one of STRONGEST. Two results of the same tokens always show the same square.
function squareFor(result, view) {
  const { zoom, results } = view;
  if (!zoom) return wholeOf(result);
  if (zoom.size) return squareAround(result, middleOf(zoom), zoom.size);
  const leaderFirst = zoom === STRONGEST[0] ? results : results.toReversed();
  const alike = leaderFirst.filter((other) => other.owner.join() === result.owner.join());
  return alike.map((other) => squareAtMark(other, view)).find(Boolean) ?? wholeOf(result);
}

function zoomByMouse(node, result, zoomTo) {
  let from = null;
  let isMouse = true;
  const isDrag = (event) => from && Math.hypot(event.clientX - from.clientX, event.clientY - from.clientY) > 6;
  node.addEventListener("pointerdown", (event) => {
    isMouse = event.pointerType === "mouse";
    from = isMouse && event.button === 0 && pointOf(node, event).inside ? event : null;
    if (from) node.setPointerCapture(event.pointerId);
  });
  node.addEventListener("pointermove", (event) => {
    if (!isDrag(event)) return;
    stopReading();
    drawFrame(node, ...[from, event].map((end) => pointOf(node, end)).map(({ x, y }) => [x, y]));
  });
  node.addEventListener("pointerup", (event) => {
    if (isDrag(event)) {
      const [a, b] = [from, event].map((end) => pointOf(node, end)).map(({ x, y }) => ({ x: Math.round(x), y: Math.round(y) }));
      const size = Math.max(Math.abs(a.x - b.x), Math.abs(a.y - b.y)) + 1;
      zoomTo(squareAround(result, { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 }, size));
    }
    from = null;
  });
  node.addEventListener("pointercancel", () => (from = null));
  // Two quick taps also make a double click, but they are only reading cells.
  node.addEventListener("dblclick", () => isMouse && zoomTo(null));
}

// Draws a map from `attentionOf`. The node's `follow` moves it to the zoom that the view then holds.
async function attentionMap(parent, result, map, view, page) {
  const marks = marksOf(result, map);
  const node = await drawMap(parent, result, map, marks, (level) => Math.max(FAINTEST, (level - 1) / (data.code.levels - 1)));
  const total = result.owner.length;
  const isSparse = map.cells.filter((cell) => cell > data.code.crossed).length <= FEW;
  let square = wholeOf(result);
  let hasDots = true;
  const marksInView = () => marks.filter((mark) => (mark.shape !== "dot" || hasDots) && holds(square, middleOf(mark)));
  const onGrid = (at) => Math.floor(at / map.step) * map.step;
  const start = () => marksInView()[0] ?? { x: onGrid(middleOf(square).x), y: onGrid(middleOf(square).y), size: map.step };
  const reader = makeReadable(node, { label: "Attention, token by token", columns: total, rows: total, step: map.step, start,
    describe: (cell) => describeWeight(result, map, cell),
    snap: (point) => markAt(node, point, marksInView()),
    reveal: (cell) => overlaps(square, cell) || page.zoom(squareAround(result, middleOf(cell), square.size)) });

  function zoomBy(factor) {
    const size = square.size * factor;
    return page.zoom(size < total ? squareAround(result, middleOf(reader.cell ?? marksInView()[0] ?? square), size) : null);
  }

  zoomByMouse(node, result, page.zoom);
  node.addEventListener("keydown", async (event) => {
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (!factor || event.ctrlKey || event.metaKey) return;
    await zoomBy(factor);
    if (reader.cell) reader.read(reader.cell);
  });
  node.follow = async () => {
    square = squareFor(result, view);
    hasDots = isSparse || (map.step > 1 && square.size < total / 2);
    if (reader.cell && !overlaps(square, reader.cell)) reader.cell = null;
    await Plotly.update(node, { visible: hasDots }, axesFor(result, square, node.layout.height), [2]);
  };
  await node.follow();

  const weight = map.isOverall ? "Attention weight: the mean over a layer's heads, in the layer where that is largest." : "Attention weight.";
  logScale(parent, `${weight} White is exactly 0.`);
  if (marks.length) {
    button(parent, `Zoom to the ${marks[0].shape === "ring" ? "worst pair" : "largest leaking weight"}`, async () => {
      reader.cell = null;
      await page.zoom(STRONGEST[sideOf(parent)]);
      node.focus({ preventScroll: true });
    });
  }
  button(parent, "Zoom in", () => zoomBy(0.5));
  button(parent, "Zoom out", () => zoomBy(2));
  button(parent, "Show all", () => page.zoom(null));
  if (result.worst) sayRing(parent, result, map);
  if (marks[0]?.shape === "diamond") sayDiamond(parent, result, map);
  if (marks.some(({ shape }) => shape === "dot") && (isSparse || map.step > 1)) {
    say(parent, `${isSparse ? "Dots" : "In a zoom, dots"} mark the largest leaking weights at their exact tokens.`);
  }
  if (result.tree) say(parent, "On the left is the tree, with each branch beside its rows. The outlines are what a branch may attend to: itself and its prefix.");
  if (!result.owner.every(Boolean)) say(parent, "Padding has no outline, and attention from it is left blank.");
  if (result.filled) say(parent, "Green bars mark image or audio tokens.");
  if (map.step > 1) say(parent, `Each cell covers ${map.step} × ${map.step} tokens. It shows their largest leaking weight, or if none leaks, their largest weight.`);
}
