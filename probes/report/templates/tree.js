// A prefix tree beside a map. `result.tree` lists its branches: runs of tokens that the same examples pass through.

const SHARED = data.colours.shared;
// The share of a map's width that the tree takes.
const TREE_WIDTH = 0.15;

const branchAt = ({ tree }, token) => tree.find(({ start, end }) => start <= token && token < end);
const isShared = (branch) => branch.examples.length > 1;

// Whether a token belongs to an example, alone or with others.
const belongsTo = (result, token, example) =>
  (result.tree ? Boolean(branchAt(result, token)?.examples.includes(example)) : result.owner[token] === example);

// The runs of tokens that the same examples hold, each with its `label`.
const blocksOf = (result) => result.tree ?? spans(result.owner).map((span) => ({ ...span, label: String(span.example) }));

// The example or examples of a token, as on an axis. Empty for padding.
const labelAt = (result, token) => (result.tree ? branchAt(result, token)?.label ?? "" : String(result.owner[token] || ""));

// An example's tokens in reading order.
function pathOf(result, example) {
  if (!result.tree) return range(result.owner.length).filter((token) => result.owner[token] === example);
  const onPath = result.tree.filter(({ examples }) => examples.includes(example)), parts = [];
  const parents = new Set(onPath.map(({ parent }) => result.tree[parent]));
  for (let branch = onPath.find((each) => !parents.has(each)); branch; branch = result.tree[branch.parent]) parts.push(branch);
  return parts.reverse().flatMap(({ start, end }) => range(end - start).map((index) => start + index));
}

// Whether two tokens lie on one example's path.
function onOnePath(result, first, second) {
  if (!result.tree) return result.owner[first] === result.owner[second];
  return branchAt(result, first).examples.some((example) => belongsTo(result, second, example));
}

// Each branch is a bar beside its rows, joined to the end of its parent. The tree shares the map's rows, and so its zoom.
function treeTraces({ tree }) {
  const bars = (branches, fillcolor) => ({ xaxis: "x2", mode: "lines", fill: "toself", fillcolor,
    line: { color: INK, width: tree.length > 40 ? 0.2 : 0.7 },
    x: branches.flatMap(({ level }) => [level - 0.3, level + 0.3, level + 0.3, level - 0.3, level - 0.3, null]),
    y: branches.flatMap(({ start, end }) => [...[start, start, end, end, start].map((edge) => edge - 0.5), null]) });
  const linked = tree.filter(({ parent }) => parent !== null);
  const links = { xaxis: "x2", mode: "lines", line: { color: INK, width: 1 },
    x: linked.flatMap(({ parent, level }) => [tree[parent].level, tree[parent].level, level, null]),
    y: linked.flatMap(({ parent, start, end }) => [tree[parent].end - 0.5, (start + end - 1) / 2, (start + end - 1) / 2, null]) };
  return [links, bars(tree.filter(isShared), SHARED), bars(tree.filter((branch) => !isShared(branch)), OWN)];
}

// The layout of a map, with room for the tree on its left and bars above its shared tokens.
function withTree({ tree }, layout) {
  const deepest = tree.reduce((most, { level }) => Math.max(most, level), 0);
  const bars = tree.filter(isShared).map(({ start, end }) => ({ type: "rect", fillcolor: SHARED, line: { color: GREY, width: 0.5 },
    x0: start - 0.5, x1: end - 0.5, yref: "y domain", y0: 1.005, y1: 1.03 }));
  return { ...layout, shapes: bars,
    xaxis: { ...layout.xaxis, domain: [TREE_WIDTH + 0.01, 1], constraintoward: "left", tickangle: -90 },
    yaxis: { ...layout.yaxis, anchor: "x2", mirror: false, showline: false },
    xaxis2: { domain: [0, TREE_WIDTH], range: [-0.5, deepest + 0.6], visible: false } };
}
