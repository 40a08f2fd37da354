// The examples as text, shaded by what moves one of them.

// Each way to shade a result. A token whose value is null was not measured.
function shadings(result) {
  const { gradient_by_token: gradients = {}, attributions, owner } = result;
  const found = Object.entries(gradients).map(([reader, values]) => ({
    key: `gradient-${reader}`, name: `example ${reader} (gradient)`, reader: +reader, values,
    note: `Darker: more of example ${reader}'s gradient lands on the token. Blue and orange each have their own scale.`,
    describe: (value) => (value ? `${percent(value)} of example ${reader}'s gradient` : "exactly 0"),
  }));
  if (attributions) {
    const { reader, source } = attributions, values = owner.map(() => null);
    pathOf(result, source).forEach((token, index) => (values[token] = belongsTo(result, token, reader) ? null : attributions.values[index]));
    found.push({
      key: "loss", name: `example ${reader}'s loss (integrated gradients)`, reader, values,
      note: `Only the tokens of example ${source}${result.tree ? ` that example ${reader} does not share` : ""} were measured. Those in grey italics were not, and may matter as much.`,
      describe: (value) => (value === null ? `not measured: only example ${source} was`
        : `adds an estimated ${value} nats a token to example ${reader}'s loss, against another token in its place`),
    });
  }
  return found;
}

// Returns each token's element, as {token, word}.
function writeExamples(parent, result, shading) {
  const { reader, values = [] } = shading ?? {}, words = [];
  const isReaders = new Set(pathOf(result, reader));
  const largest = (own) => values.reduce((most, v, t) => (isReaders.has(t) === own ? Math.max(most, Math.abs(v)) : most), 0);
  const ownScale = largest(true), otherScale = largest(false);
  parent.replaceChildren();
  for (const { label, start, end, level, examples } of blocksOf(result)) {
    const paragraph = element("p", parent), [colour, scale] = isReaders.has(start) ? [OWN, ownScale] : [CROSSED, otherScale];
    const name = element("b", paragraph, `${label}  `);
    if (level) paragraph.style.marginLeft = `${Math.min(level, 10)}em`;
    if (examples?.length > 1) name.style.background = SHARED;
    for (let token = start; token < end; token++) {
      const value = values[token], word = element("span", paragraph, visible(result.tokens[token]), value === null ? "unmeasured" : "");
      if (value) word.style.background = colour + Math.round(30 + 150 * Math.abs(value) / scale).toString(16);
      words.push({ token, word });
    }
  }
  return words;
}

function textView(box, result, view, page) {
  const choices = shadings(result), byKey = (key) => choices.find((choice) => choice.key === key);
  let shading = byKey(view.shade) ?? byKey(`gradient-${(result.worst_pair ?? result.measures.worst_pair)?.[0]}`) ?? choices[0];
  const picker = shading && element("select", element("label", box, "What moves "));
  if (!shading) sayNothingToDraw(box, result, "gradient between examples");
  if (!hasText(result)) say(box, "Each dot is a token. The report holds no text of your examples; the trainer command adds it with --quote.");
  const note = say(box, shading?.note), text = element("div", box, "", "text");
  let words = writeExamples(text, result, shading), at = 0;
  if (picker) {
    picker.replaceChildren(...choices.map(({ name, key }) => new Option(name, key, false, key === shading.key)));
    picker.onchange = () => {
      shading = byKey(picker.value);
      note.textContent = shading.note;
      words = writeExamples(text, result, shading);
      page.shade(shading.key);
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
