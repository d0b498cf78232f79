// The chosen expert's card: the stored one, or else what the atlas and the sample of texts show.
const MOST_AXES = 16, CONTEXTS = 8, CHARACTERS_BEFORE = 36, CHARACTERS_AFTER = 18;
const EFFECT_LABELS = { exact: "effect", estimate: "estimated effect", screen: "effect in the screen" };

function cardOf(cell) {
  const roles = data.families
    .filter((family) => family.cells.includes(cell))
    .map((family) => `In the ${isolated(family.name)} family (${family.verdict}).`);
  if (data.critical.includes(cell)) roles.unshift("Critical: alone, it harms every axis.");
  const heading = [element("h3", {}, `Expert ${nameOf(cell)}`), element("div", { class: "note" }, roles.join(" "))];
  const stored = document.getElementById(`card-${ablated.get(cell)?.card}`)?.cloneNode(true);
  stored?.removeAttribute("id");
  return [...heading, stored ?? briefCard(cell)];
}

function briefCard(cell) {
  const command = element("code", {}, `lesion expert DIR ${nameOf(cell)}`);
  const more = element("p", { class: "note" }, command, " makes its full card, with its exact effect.");
  return element("div", { class: "card" }, axisTable(cell), ...(sample ? fromSample(cell) : []), more);
}

function axisTable(cell) {
  const own = ratesOf(cell), { values, source } = effectsOf(cell), axes = data.axes.map((_, axis) => axis);
  if (axes.length > MOST_AXES) axes.sort((one, other) => own[other] - own[one]).splice(MOST_AXES);
  const bar = (value, all, text) => element("td", { class: "bar", style: `--s: ${value > 0 ? value / largest(all) : 0}` }, text);
  const rows = axes.map((axis) => {
    const effect = source ? [bar(values[axis], values, nats(values[axis]))] : [];
    return element("tr", {}, element("td", {}, data.axes[axis]), bar(own[axis], own, percent(own[axis])), ...effect);
  });
  const first = axes.length < data.axes.length ? `axis (top ${MOST_AXES} of ${data.axes.length})` : "axis";
  const labels = [first, "rate", ...(source ? [EFFECT_LABELS[source]] : [])];
  return element("table", {}, element("tr", {}, ...labels.map((label) => element("th", {}, label))), ...rows);
}

function fromSample(cell) {
  const weights = `${percent(sample.first[cell])} of the gate weight at a text's first token, and ${percent(sample.later[cell])} elsewhere`;
  const sentence = element("p", {}, `In a sample of texts, it takes ${weights}.`);
  const heaviest = sample.texts.flatMap((text, index) => {
    const shares = text.pieces.map((_, position) => shareOf(cell, text.start + position) ?? -1);
    const share = Math.max(...shares);
    return share < 0 ? [] : [{ index, position: shares.indexOf(share), share }];
  });
  const rows = heaviest.sort((one, other) => other.share - one.share).slice(0, CONTEXTS).map(contextRow);
  if (!rows.length) return [sentence];
  return [sentence, element("h4", {}, "Where it weighs most in that sample"), element("table", { class: "contexts" }, ...rows)];
}

function contextRow({ index, position, share }) {
  const { axis, pieces } = sample.texts[index];
  // A token that ends inside a character is shown as that character.
  const whole = Math.max(position, pieces.findIndex((piece, at) => piece && at >= position));
  const before = [...pieces.slice(0, position).join("")], after = [...pieces.slice(whole + 1).join("")];
  const context = element(
    "td",
    { dir: "auto" },
    oneLine((before.length > CHARACTERS_BEFORE ? "…" : "") + before.slice(-CHARACTERS_BEFORE).join("")),
    element("mark", {}, oneLine(pieces[whole] || "\ufffd")),
    oneLine(after.slice(0, CHARACTERS_AFTER).join("") + (after.length > CHARACTERS_AFTER ? "…" : "")),
  );
  const opener = { type: "button", class: "link", title: "Open this text", "data-text": index, "data-position": position };
  return element("tr", {}, element("td", {}, element("button", opener, axis)), element("td", {}, percent(share, 0)), context);
}
