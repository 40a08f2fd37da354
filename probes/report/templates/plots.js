// What the plots share. Plotly only draws them: it takes no events, so that a swipe over one scrolls the page.

const { own: OWN, crossed: CROSSED, filled: FILLED } = data.colours;
const INK = "#1b1f24", GREY = "#8a8f98";
const heatmap = (z, colorscale, more) => ({ type: "heatmap", z, zmin: -1, zmax: 1, colorscale, showscale: false, ...more });

// Plotly reads tags in its labels, so a user's text goes through this.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

async function plot(parent, traces, layout) {
  const node = element("div", parent, "", "plot");
  const axis = (given) => ({ zeroline: false, showgrid: false, showline: true, linecolor: GREY, automargin: true,
    ...given, title: { text: given.title, standoff: 6 } });
  await Plotly.newPlot(node, traces, {
    height: 280, margin: { l: 50, r: 14, t: 14, b: 40 }, font: { size: 12, color: INK }, showlegend: false,
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, ...layout, xaxis: axis(layout.xaxis), yaxis: axis(layout.yaxis),
  }, { staticPlot: true });
  return node;
}

// Between a plot's own coordinates and pixels from its top left corner.
function toPixels(node, x, y) {
  const { xaxis, yaxis } = node._fullLayout;
  return [xaxis._offset + xaxis.l2p(x), yaxis._offset + yaxis.l2p(y)];
}

function pointOf(node, { clientX, clientY }) {
  const { xaxis, yaxis } = node._fullLayout, box = node.getBoundingClientRect();
  const left = clientX - box.left - xaxis._offset, top = clientY - box.top - yaxis._offset;
  const inside = left >= 0 && left <= xaxis._length && top >= 0 && top <= yaxis._length;
  return { x: xaxis.p2l(left), y: yaxis.p2l(top), inside };
}

const outlineOf = ({ x, y }) => ({ type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: INK, width: 3 } });
const squareHeight = (parent) => Math.min(470, parent.clientWidth);
const squareAxes = (x, y) => ({
  xaxis: { constrain: "domain", mirror: true, ...x },
  yaxis: { scaleanchor: "x", constrain: "domain", mirror: true, ...y },
});

// Bars beside a plot, at the tokens that an image or a clip fills.
const filledBars = (result, axes) => spans(result.filled ?? []).flatMap(({ start, end }) => axes.map((axis) => {
  const other = axis === "x" ? "y" : "x";
  return { type: "rect", fillcolor: FILLED, line: { width: 0 }, [`${axis}0`]: start - 0.5, [`${axis}1`]: end - 0.5,
    [`${other}ref`]: `${other} domain`, [`${other}0`]: 1.005, [`${other}1`]: 1.025 };
}));
