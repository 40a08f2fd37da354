// The examples as text, shaded by how much one of them depends on each token.

const largestSize = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);

// Each way to shade a result. A token whose value is null was not measured.
function shadings(result) {
  const { gradient_by_token: gradients = {}, attributions, owner } = result;
  const readers = Object.entries(gradients).map(([reader, values]) => ({ reader, values, limit: largestSize(values) }));
  const found = readers.map(({ reader, values, limit }) => ({
    key: `gradient-${reader}`, name: `example ${reader}'s input gradient`, reader: +reader, values,
    note: `Example ${reader}'s input gradient is the gradient of its outputs with respect to each token's embedding. It should be 0 on other examples.`,
    colour: (value, isOwn) => ({ stops: isOwn ? STOPS.own : STOPS.crossed, shade: value / limit }),
    drawScale: (parent) => drawScale(parent, OWN_AND_LEAKING, ["above 0", percent(limit)],
      "Share of the input gradient on the token. An unshaded token has exactly 0."),
    describe: (value) => (value ? `${percent(value)} of example ${reader}'s input gradient` : "exactly 0"),
  }));
  if (attributions) {
    const { reader, source } = attributions, values = owner.map(() => null);
    pathOf(result, source).forEach((token, index) => (values[token] = belongsTo(result, token, reader) ? null : attributions.values[index]));
    const limit = largestSize(values);
    found.push({
      key: "loss", name: `effect on example ${reader}'s loss`, reader, values,
      note: `Estimated by integrated gradients. Only the tokens of example ${source}${result.tree ? ` that example ${reader} does not share` : ""} were measured. Those in grey italics were not, and may matter as much.`,
      colour: (value) => ({ stops: value > 0 ? STOPS.crossed : STOPS.lower, shade: Math.abs(value) / limit }),
      drawScale: (parent) => signedScale(parent, limit, "Change in loss per token. Orange: the token raises it. Purple: the token lowers it."),
      describe: (value) => (value === null ? `not measured: only example ${source} was`
        : `${value < 0 ? "lowers" : "raises"} example ${reader}'s loss per token by an estimated ${Math.abs(value)}, against another token in its place`),
    });
  }
  return found;
}

// Returns each token's element, as {token, word}.
function writeExamples(parent, result, shading) {
  const { reader, values = [] } = shading ?? {}, words = [];
  const isReaders = new Set(pathOf(result, reader));
  parent.replaceChildren();
  for (const { label, start, end, level, examples } of blocksOf(result)) {
    const paragraph = element("p", parent);
    const name = element("b", paragraph, `${examples?.length > 1 ? "Examples" : "Example"} ${label}  `);
    if (level) paragraph.style.marginLeft = `${Math.min(level, 10)}em`;
    if (examples?.length > 1) name.style.background = SHARED;
    for (let token = start; token < end; token++) {
      const value = values[token], word = element("span", paragraph, visible(result.tokens[token]), value === null ? "unmeasured" : "");
      if (value) paint(word, shading.colour(value, isReaders.has(token)));
      if (token === result.worst?.query || token === result.worst?.key) word.classList.add("worst");
      words.push({ token, word });
    }
  }
  return words;
}

function textView(box, result, view, page) {
  const choices = shadings(result), byKey = (key) => choices.find((choice) => choice.key === key);
  let shading = byKey(view.shades[sideOf(box)]) ?? byKey(`gradient-${result.worst?.reader}`) ?? choices[0];
  const picker = shading && element("select", element("label", box, "Shade by "));
  if (!shading) sayNothingToDraw(box, result, "gradient between examples");
  if (!hasText(result)) say(box, "Each dot is a token. The report holds no text of your examples; the trainer command adds it with --quote.");
  const note = say(box, shading?.note), text = element("div", box, "", "text");
  const scale = element("div", box);
  shading?.drawScale(scale);
  if (result.worst) say(box, "The worst pair of tokens is underlined.");
  let words = writeExamples(text, result, shading), at = 0;
  if (picker) {
    picker.replaceChildren(...choices.map(({ name, key }) => new Option(name, key, false, key === shading.key)));
    picker.onchange = () => {
      shading = byKey(picker.value);
      note.textContent = shading.note;
      words = writeExamples(text, result, shading);
      scale.replaceChildren();
      shading.drawScale(scale);
      page.shade(sideOf(box), shading.key);
    };
  }

  function read(index) {
    stopReading();
    if (index < 0) return;
    const { token, word } = words[(at = index)];
    word.classList.add("chosen");
    showTooltip(word, nameTokens(result, token) + (shading ? `\n${shading.describe(shading.values[token])}` : ""));
  }

  const readTarget = ({ target }) => read(words.findIndex(({ word }) => word === target));
  text.addEventListener("pointerover", (event) => event.pointerType === "mouse" && readTarget(event));
  text.addEventListener("click", readTarget);
  text.addEventListener("keydown", (event) => {
    if (!ARROWS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [right, down] = ARROWS[event.key], next = clamp(at + (right + 10 * down) * strideOf(event), 0, words.length - 1);
    words[next].word.scrollIntoView({ block: "nearest" });
    read(next);
  });
  takeFocus(text, "The examples' tokens", () => read(at));
}
