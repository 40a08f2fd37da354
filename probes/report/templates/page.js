// The controls. Two results share each row of the page; one result sets its views next to each other.

const pickers = [byId("mode-0"), byId("mode-1")];
const view = readAddress();
let drawing = Promise.resolve();

// Runs `work` once all earlier drawing is done.
function inTurn(work) {
  document.body.dataset.state = "drawing";
  const turn = (drawing = drawing.then(work).catch(reportError).then(() => {
    if (turn === drawing) document.body.dataset.state = "ready";
  }));
  return turn;
}

function fill(select, entries, value) {
  select.replaceChildren(...entries.map(([key, text]) => new Option(text, key)));
  select.value = value;
}

function fillControls() {
  const results = data.results.map((result, index) => [index, `${visible(result.name)} (${result.verdict})`]);
  fill(pickers[0], results, data.results.indexOf(view.results[0]));
  fill(pickers[1], [[-1, "nothing"], ...results], data.results.indexOf(view.results[1]));
  const layers = layersOf(view.results), heads = range(layers[view.layer]?.crossing.length ?? 0).map((head) => [head, head]);
  fill(byId("layer"), [[-1, "all"], ...layerNumbers(layers).entries()], view.layer);
  fill(byId("head"), heads.length ? heads : [[0, "all"]], view.head);
  byId("head").disabled = !heads.length;
}

function clear(node) {
  node.querySelectorAll(".plot").forEach(Plotly.purge);
  node.replaceChildren();
}

function layOut(results) {
  const views = byId("views");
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

// Draws the views with these names again, or the whole page.
function draw(names) {
  const { results } = view;
  fillControls();
  return inTurn(async () => {
    const views = byId("views");
    stopReading();
    views.style.minHeight = `${views.offsetHeight}px`; // So that the page does not jump while it is empty.
    if (!names) layOut(results);
    for (const name of names ?? Object.keys(VIEWS)) {
      for (const [side, result] of results.entries()) {
        const box = byId(`${name}-${side}`);
        box.style.minHeight = `${box.offsetHeight}px`;
        clear(box);
        if (results.length > 1) element("span", box, visible(result.name), `tag ${result.verdict}`);
        await VIEWS[name][1](box, result, view, page);
        box.style.minHeight = "";
      }
    }
    views.style.minHeight = "";
  });
}

function change(changes) {
  Object.assign(view, changes);
  const heads = layersOf(view.results)[view.layer]?.crossing.length;
  if (!heads) view.layer = -1;
  if (!(view.head < heads)) view.head = 0;
  writeAddress(view);
}

// A zoom that was made by hand stays in place, so that heads can be compared there.
function chooseHead(layer, head) {
  change({ layer, head });
  return draw(["attention", "heads"]);
}

const page = {
  // Shows a head, and goes to its map on the side of the page that `box` is on.
  async open(box, layer, head) {
    const map = byId(`attention-${sideOf(box)}`);
    if (view.zoom) view.zoom = STRONGEST[sideOf(box)];
    await chooseHead(layer, head);
    map.scrollIntoView({ block: "start" });
    map.querySelector(".plot")?.focus({ preventScroll: true });
  },
  zoom(zoom) {
    change({ zoom });
    return inTurn(async () => {
      for (const node of document.querySelectorAll(".plot")) await node.follow?.();
      stopReading();
    });
  },
  shade: (side, shade) => change({ shades: view.shades.with(side, shade) }),
};

async function showAddress() {
  await draw();
  if (location.hash) byId(view.shades.some(Boolean) && view.layer < 0 && !view.zoom ? "text-0" : "attention-0").scrollIntoView();
}

for (const picker of pickers) {
  picker.onchange = () => {
    change({ results: pickers.map(({ value }) => data.results[value]).filter(Boolean) });
    draw();
  };
}
byId("layer").onchange = byId("head").onchange = () => chooseHead(+byId("layer").value, +byId("head").value);
addEventListener("hashchange", () => {
  Object.assign(view, readAddress());
  showAddress();
});

// A phone also resizes the window when it hides its address bar, which changes nothing here.
let drawnWidth = byId("views").clientWidth, resizing;
addEventListener("resize", () => {
  if (byId("views").clientWidth === drawnWidth) return;
  drawnWidth = byId("views").clientWidth;
  document.body.dataset.state = "drawing";
  clearTimeout(resizing);
  resizing = setTimeout(draw, 150);
});
showAddress();
