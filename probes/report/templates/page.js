// The controls. Two modes share each row of the page; one mode sets its views next to each other.

const pickers = [byId("mode-0"), byId("mode-1")];
const choice = { layer: -1, head: 0 };
const shown = () => pickers.map((picker) => data.results[picker.value]).filter(Boolean);
let drawing = Promise.resolve();

function fill(select, entries, value) {
  select.replaceChildren(...entries.map(([key, text]) => new Option(text, key)));
  select.value = value;
}

function clear(node) {
  node.querySelectorAll(".plot").forEach(Plotly.purge);
  node.replaceChildren();
}

function layOut() {
  const results = shown(), views = byId("views");
  clear(views);
  const verdicts = element("div", views, "", "pair");
  for (const result of results) {
    const caption = element("p", verdicts, "", "caption");
    element("span", caption, `${visible(result.name)}: ${result.verdict}`, `tag ${result.verdict}`);
    caption.append(visible(result.headline));
  }
  const shared = results.length === 1 && element("div", views, "", "pair");
  for (const [name, [title]] of Object.entries(VIEWS)) {
    const section = element("section", shared || views);
    element("h3", section, title);
    const row = element("div", section, "", shared ? "" : "pair");
    results.forEach((_, side) => (element("div", row).id = `${name}-${side}`));
  }
}

function draw(names) {
  document.body.dataset.state = "drawing";
  const turn = (drawing = drawing.then(async () => {
    const results = shown(), layers = results.find((result) => result.attention)?.attention.layers ?? [];
    fill(byId("layer"), [[-1, "all"], ...range(layers.length).map((i) => [i, i])], choice.layer);
    const heads = range(layers[choice.layer]?.crossing.length ?? 0).map((i) => [i, i]);
    fill(byId("head"), heads.length ? heads : [[0, "all"]], choice.head);
    byId("head").disabled = !heads.length;
    hideTooltip();
    if (!names) layOut();
    for (const name of names ?? Object.keys(VIEWS)) {
      for (const [side, result] of results.entries()) {
        const box = byId(`${name}-${side}`);
        box.style.minHeight = `${box.offsetHeight}px`;
        clear(box);
        if (results.length > 1) element("span", box, visible(result.name), `tag ${result.verdict}`);
        await VIEWS[name][1](box, result, choice, (layer, head) => {
          choose(layer, head);
          byId(`attention-${side}`).scrollIntoView({ block: "center" });
        });
      }
    }
    if (turn === drawing) document.body.dataset.state = "ready";
  }));
}

function choose(layer, head) {
  Object.assign(choice, { layer, head: layer < 0 ? 0 : head });
  draw(["attention", "heads"]);
}

const modes = data.results.map((result, index) => [index, `${visible(result.name)} (${result.verdict})`]);
const first = data.first.map((name) => data.results.findIndex((result) => result.name === name));
fill(pickers[0], modes, first[0]);
fill(pickers[1], [[-1, "nothing"], ...modes], first[1] ?? -1);
pickers.forEach((picker) => (picker.onchange = () => draw()));
byId("layer").onchange = byId("head").onchange = () => choose(+byId("layer").value, +byId("head").value);
draw();
