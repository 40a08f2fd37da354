// Reading one cell of a plot, in the same way by mouse, by touch and by keyboard.

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const strideOf = (event) => (event.shiftKey ? 10 : 1);

// Shows text above the element that it is about, where no finger covers it.
function showTooltip(about, text) {
  const tip = Object.assign(byId("tooltip"), { textContent: text, hidden: false }), box = about.getBoundingClientRect();
  tip.style.left = "0";
  const left = clamp(box.left + box.width / 2 - tip.offsetWidth / 2, 4, document.documentElement.clientWidth - tip.offsetWidth - 4);
  const above = box.top - tip.offsetHeight - 14;
  tip.style.left = `${scrollX + left}px`;
  tip.style.top = `${scrollY + (above > 0 ? above : box.bottom + 14)}px`;
}

function stopReading() {
  byId("tooltip").hidden = true;
  document.querySelectorAll(".frame").forEach((frame) => frame.remove());
  document.querySelector(".chosen")?.classList.remove("chosen");
}

document.addEventListener("click", (event) => event.target.closest(".plot, .text") || stopReading());
document.addEventListener("keydown", (event) => event.key === "Escape" && stopReading());

// Outlines a part of a plot, as far as it is in view, and never too small to see.
function drawFrame(node, [x0, y0], [x1, y1]) {
  const within = (axis, value) => clamp(value, Math.min(...axis.range), Math.max(...axis.range));
  const { xaxis, yaxis } = node._fullLayout;
  const [a, b] = [[x0, y0], [x1, y1]].map(([x, y]) => toPixels(node, within(xaxis, x), within(yaxis, y)));
  const [width, height] = [0, 1].map((axis) => Math.max(7, Math.abs(a[axis] - b[axis])));
  const frame = element("div", node, "", "frame");
  Object.assign(frame.style, { width: `${width}px`, height: `${height}px`,
    left: `${(a[0] + b[0] - width) / 2}px`, top: `${(a[1] + b[1] - height) / 2}px` });
  return frame;
}

// Makes `node` reachable by Tab. `read` shows the place at which the keys start, or where they were left.
function takeFocus(node, label, read) {
  Object.assign(node, { tabIndex: 0, role: "application", ariaLabel: `${label}. The arrow keys read it.` });
  node.addEventListener("focus", () => node.matches(":focus-visible") && read());
  node.addEventListener("blur", stopReading);
  node.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && stopReading());
}

// A cell is {x, y, size}: its first column and row, and how many of each it spans. Without `rows` it is a whole column.
//   describe(cell)   its text
//   start()          the cell at which the keys begin
//   snap(point)      a marked cell that the pointer counts as being on
//   reveal(cell)     brings a cell into view
//   open(cell)       what a click, a second tap or Enter does
// Returns the reader, whose `cell` was last chosen by a click, a tap or a key. Hovering chooses none.
function makeReadable(node, { label, columns, rows, step = 1, describe, start, snap, reveal, open }) {
  const onGrid = (at, count) => Math.floor(clamp(at + 0.5, 0, count - 1) / step) * step;
  const cellAt = ({ x, y }) => ({ x: onGrid(x, columns), y: onGrid(y, rows ?? 1), size: step });
  const reader = { cell: null, read };
  const current = () => reader.cell ?? start?.() ?? cellAt({ x: 0, y: 0 });

  function read(cell, hint) {
    reader.cell = cell;
    show(cell, hint);
  }

  function show(cell, hint = "") {
    stopReading();
    const [top, bottom] = rows ? [cell.y - 0.5, cell.y + cell.size - 0.5] : [-Infinity, Infinity];
    showTooltip(drawFrame(node, [cell.x - 0.5, top], [cell.x + cell.size - 0.5, bottom]), describe(cell) + hint);
  }

  function cellUnder(event) {
    const point = pointOf(node, event);
    return snap?.(point) ?? (point.inside ? cellAt(point) : null);
  }

  let byMouse = true, tapped = null;
  node.addEventListener("pointerdown", (event) => (byMouse = event.pointerType === "mouse"));
  node.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "mouse" || event.buttons) return;
    const cell = cellUnder(event);
    if (cell) show(cell);
    else stopReading();
  });
  node.addEventListener("click", (event) => {
    const cell = cellUnder(event), isAgain = cell?.x === tapped?.x && cell?.y === tapped?.y;
    tapped = cell;
    if (!cell) stopReading();
    else if (open && (byMouse || isAgain)) open(cell);
    else read(cell, open ? "\nTap again to open it." : "");
  });
  node.addEventListener("keydown", async (event) => {
    if (open && event.key === "Enter") open(current());
    if (!ARROWS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [right, down] = ARROWS[event.key].map((by) => by * step * strideOf(event));
    reader.cell = cellAt({ x: current().x + right, y: current().y + down });
    await reveal?.(reader.cell);
    read(reader.cell);
  });
  takeFocus(node, label, () => read(current()));
  return reader;
}
