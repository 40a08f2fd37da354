// Colour scales, as in the PNG figures. A shade is a place on one, from 0 to 1. An exact zero has none, and stays white.

const { stops: STOPS } = data.scale;
const EXPECTED = data.colours.expected;
const FAINTEST = 0.005;
// The shade at which a scale has the legend's colour.
const FULL_COLOUR = 0.8;

const logShade = (value) => clamp(1 + Math.log10(value) / data.scale.decades, FAINTEST, 1);
const signedShade = (ratio) => Math.sign(ratio) * clamp(Math.abs(ratio), FAINTEST, 1);

// Plotly's scales. The two-sided ones run from -1 to 1, and MAP_SCALE has what is allowed below 0.
const spread = (colours, from, to) => colours.map((colour, index) => [from + (to - from) * (index / (colours.length - 1)), colour]);
const twoSided = (below) => [...spread(below.toReversed(), 0, 0.5), ...spread(STOPS.crossed, 0.5, 1)];
const MAP_SCALE = twoSided(STOPS.own);
const SIGNED_SCALE = twoSided(STOPS.lower);
const SHARE_SCALE = [[0, "white"], ...spread(STOPS.crossed, FAINTEST, 1).slice(0, -1), [1, STOPS.crossed.at(-1)]];

// Gives a word the background of a shade.
function paint(word, { stops, shade }) {
  const place = shade * (stops.length - 1);
  const below = Math.min(Math.floor(place), stops.length - 2);
  word.style.background = `color-mix(in srgb, ${stops[below + 1]} ${(100 * (place - below)).toFixed(1)}%, ${stops[below]})`;
  if (shade > 0.72) word.style.color = "white";
}

// `bars` are [colours, name], and `labels` are spread evenly below them.
function drawScale(parent, bars, labels, title) {
  const scale = element("div", parent, "", "scale");
  for (const [colours, name] of bars) {
    element("div", scale, name, "bar").style.background = `linear-gradient(to right, ${colours.join()})`;
  }
  const ticks = element("div", scale, "", "ticks");
  for (const [index, label] of labels.entries()) {
    element("span", ticks, label).style.left = `${100 * index / (labels.length - 1)}%`;
  }
  element("div", scale, title);
}

const OWN_AND_LEAKING = [[STOPS.own, "within an example"], [STOPS.crossed, "leaking"]];

function logScale(parent, title) {
  drawScale(parent, OWN_AND_LEAKING, data.scale.labels, title);
}

function signedScale(parent, limit, title) {
  drawScale(parent, [[[...STOPS.lower.toReversed(), ...STOPS.crossed], ""]], [`-${limit}`, "0", `+${limit}`], title);
}

function shareScale(parent, title) {
  drawScale(parent, [[STOPS.crossed, ""]], ["above 0", "25%", "50%", "75%", "100%"], title);
}

// For a map of a few flat colours. `entries` are [colour, meaning].
function colourKey(parent, entries) {
  const key = element("div", parent, "", "legend key");
  for (const [colour, meaning] of entries) {
    const entry = element("span", key);
    element("i", entry).style.background = colour;
    entry.append(meaning);
  }
}
