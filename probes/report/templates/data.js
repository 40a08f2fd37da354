// Unpacking the evidence, and the words for its numbers and tokens. A user's text only ever goes into textContent.

async function inflate(text, format) {
  const bytes = Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream(format)));
}

function element(tag, parent, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const byId = (id) => document.getElementById(id);
const say = (box, text) => element("p", box, text, "note");
const button = (box, text, onclick) => Object.assign(element("button", box, text), { onclick });

element("script", document.head, await (await inflate(byId("plotly").textContent, "gzip")).text());
const data = await (await inflate(byId("evidence").textContent, "gzip")).json();
for (const [key, text] of Object.entries(data.maps)) {
  data.maps[key] = new Uint8Array(await (await inflate(text, "deflate")).arrayBuffer());
}

const sideOf = (box) => Number(box.id.at(-1));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const range = (count) => Array.from({ length: count }, (_, index) => index);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const visible = (text) => text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (char) =>
  char === "\n" ? "\\n" : `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);

function percent(share) {
  if (share === 0) return "exactly 0";
  if (share < 1e-5) return `${(100 * share).toExponential(1)}%`;
  return `${share < 0.01 ? (100 * share).toPrecision(2) : (100 * share).toFixed(share >= 0.995 && share < 1 ? 1 : 0)}%`;
}

// The runs of tokens that have one owner, apart from padding.
function spans(owner) {
  const found = [];
  owner.forEach((example, token) => {
    if (found.at(-1)?.example !== example) found.push({ example, start: token });
    found.at(-1).end = token + 1;
  });
  return found.filter((span) => span.example);
}

function namePlace({ owner, width }, first, last) {
  if (owner.length === width) return last > first ? `tokens ${first}–${last}` : `token ${first}`;
  const place = (token) => `token ${token % width} of row ${Math.floor(token / width)}`;
  return last > first ? `${place(first)} to ${place(last)}` : place(first);
}

// A trainer's report holds no text unless that was asked for.
const hasText = (result) => result.tokens.some((text) => text !== "·");

function nameOwners(result, token) {
  if (!result.owner[token]) return "padding";
  return `${result.tree && isShared(branchAt(result, token)) ? "shared by examples" : "example"} ${labelAt(result, token)}`;
}

function nameTokens(result, start, count = 1) {
  const last = Math.min(start + count, result.owner.length) - 1;
  const owners = [...new Set([start, last].map((token) => nameOwners(result, token)))];
  if (!hasText(result)) return `${namePlace(result, start, last)} (${owners.join(" to ")})`;
  const text = visible(result.tokens.slice(start, last + 1).join(""));
  return `“${text.length > 60 ? `${text.slice(0, 60)}…` : text}” (${namePlace(result, start, last)}, ${owners.join(" to ")})`;
}

// Why attention from one token to another is forbidden.
function nameFault(result, query, key) {
  if (!result.owner[key]) return "to padding";
  return onOnePath(result, query, key) ? "to a later token" : "across a boundary";
}

// The number of each attention layer in the model. In a hybrid that is not its place among the attention layers.
function layerNumbers(layers) {
  const numbers = layers.map(({ module }) => Number(/\.(\d+)(\.|$)/.exec(module)?.[1]));
  return numbers.some(Number.isNaN) || new Set(numbers).size < layers.length ? range(layers.length) : numbers;
}

const nameHead = (result, layer, head) => `layer ${layerNumbers(result.attention.layers)[layer]}, head ${head}`;
