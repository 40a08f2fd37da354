// The view, and its place in the address: #show=naive&beside=varlen&layer=3&head=1&zoom=strongest&shade=loss&shade-beside=gradient-2
// The address is anybody's text. It only ever picks among what the record holds, and what does not fit is left out.

// For each side of the page: the zoom that follows its marked cell, and the key of its shading.
const STRONGEST = ["strongest", "strongest-beside"];
const SHADE_KEYS = ["shade", "shade-beside"];

const resultNamed = (name) => data.results.find((result) => result.name === name);
const wholeNumber = (text) => (/^\d{1,7}$/.test(text ?? "") ? Number(text) : undefined);

// The layers that the controls offer: those of the first result that has any.
const layersOf = (results) => results.find((result) => result.attention)?.attention.layers ?? [];

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), first = resultNamed(given.get("show"));
  const results = (first ? [first, resultNamed(given.get("beside"))] : data.first.map(resultNamed)).filter(Boolean);
  const layers = layersOf(results), layer = layerNumbers(layers).indexOf(wholeNumber(given.get("layer")));
  const head = wholeNumber(given.get("head")), [x, y, size] = (given.get("zoom") ?? "").split("-").map(wholeNumber);
  const square = x >= 0 && y >= 0 && size > 0 ? { x, y, size } : null;
  return { results, layer, head: head < layers[layer]?.crossing.length ? head : 0,
    zoom: STRONGEST.includes(given.get("zoom")) ? given.get("zoom") : square,
    shades: SHADE_KEYS.map((key) => /^(loss|gradient-\d+)$/.exec(given.get(key) ?? "")?.[0]) };
}

function writeAddress({ results, layer, head, zoom, shades }) {
  const entries = { show: results[0].name, beside: results[1]?.name,
    ...(layer >= 0 && { layer: layerNumbers(layersOf(results))[layer], head }),
    zoom: zoom?.size ? `${zoom.x}-${zoom.y}-${zoom.size}` : zoom,
    [SHADE_KEYS[0]]: shades[0], [SHADE_KEYS[1]]: shades[1] };
  const address = new URLSearchParams(Object.entries(entries).filter(([, value]) => value !== undefined && value !== null));
  // A page that is shown inside another, as by a notebook or an experiment tracker, may have no address to change.
  try {
    history.replaceState(null, "", `#${address}`);
  } catch (error) {
    if (error.name !== "SecurityError") throw error;
  }
}
