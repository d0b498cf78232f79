// The map, the text under it, and what clicks and keys do to them.
const byId = (id) => document.getElementById(id);
const map = byId("map"), tokens = byId("tokens"), cells = everyCell.map(cellElement);
const view = { cell: 0, axis: -1, text: sample?.texts[0], position: 0, colouring: null };

function cellElement(cell) {
  const made = element("div", { role: "gridcell", "data-cell": cell });
  made.classList.toggle("critical", data.critical.includes(cell));
  return made;
}

function buildMap() {
  const height = Math.max(7, Math.min(22, Math.floor(420 / data.layers.length)));
  const columnStep = 2 ** Math.max(0, Math.ceil(Math.log2(data.experts / 16))), rowStep = height < 11 ? 2 : 1;
  map.style.setProperty("--experts", data.experts);
  map.style.setProperty("--row", `${height}px`);
  const numbers = everyCell.slice(0, data.experts).map((expert) => element("span", {}, expert % columnStep ? "" : expert));
  map.append(element("div", { class: "numbers", "aria-hidden": true }, element("span", {}, "layer"), ...numbers));
  data.layers.forEach((layer, row) => {
    const header = element("span", { role: "rowheader", "aria-label": `layer ${layer}` }, row % rowStep ? "" : layer);
    map.append(element("div", { role: "row" }, header, ...cells.slice(row * data.experts, (row + 1) * data.experts)));
  });
}

function markedFamilies() {
  const chosen = byId("marking").value;
  return data.families.filter((family, index) => (chosen === "modules" ? family.is_module : chosen === String(index)));
}

function paint() {
  const { make, takesAxis } = COLOURINGS[byId("colouring").value];
  byId("axis").parentNode.hidden = !takesAxis;
  view.axis = Number(byId("axis").value);
  view.colouring = make(view);
  const families = markedFamilies(), members = new Set(families.flatMap((family) => family.cells));
  cells.forEach((each, cell) => {
    each.style.backgroundColor = view.colouring.colour(cell);
    each.classList.toggle("member", members.has(cell));
  });
  const key = (mark, label) => element("span", {}, element("i", { class: mark }), label);
  const legend = [element("span", {}, view.colouring.caption), ...view.colouring.legend];
  if (members.size) legend.push(key("member", byId("marking").value === "modules" ? "in a modular or specific family" : "in the family"));
  if (data.critical.length) legend.push(key("critical", "critical"));
  byId("legend").replaceChildren(...legend);
  describe(view.cell);
}

function describe(cell) {
  const words = `Expert ${nameOf(cell)}: ${view.colouring.words(cell)}`;
  byId("pointed").textContent = words;
  cells[cell].setAttribute("aria-label", words);
}

// One of a group takes the Tab key, and the arrows move within the group.
function select(group, chosen, focus) {
  const previous = group.querySelector("[aria-selected]");
  chosen.setAttribute("aria-selected", true);
  chosen.tabIndex = 0;
  if (focus) chosen.focus();
  if (previous !== chosen) for (const name of ["aria-selected", "tabindex"]) previous?.removeAttribute(name);
}

function chooseExpert(cell, focus = false) {
  view.cell = cell;
  describe(cell);
  select(map, cells[cell], focus);
  byId("chosen").replaceChildren(...cardOf(cell));
  if (sample) shadeTokens();
}

function chooseText(index) {
  byId("text").value = index;
  [view.text, view.position] = [sample.texts[index], 0];
  const option = (piece, position) => element("span", { role: "option", "data-token": position }, piece.replaceAll("\n", "↵\n"));
  tokens.replaceChildren(...view.text.pieces.map(option));
  select(tokens, tokens.firstChild, false);
}

function chooseToken(position, focus = false) {
  view.position = position;
  select(tokens, tokens.children[position], focus);
  byId("colouring").value = "token";
  paint();
  shadeTokens();
}

function shadeTokens() {
  const { cell, text, position } = view, shares = text.pieces.map((_, at) => shareOf(cell, text.start + at));
  const top = Math.max(largest(shares), 1 / data.active);
  shares.forEach((share, at) => tokens.children[at].style.setProperty("--s", share === undefined ? 0 : 0.15 + (0.75 * share) / top));
  const routed = choices(rowOf(cell), text.start + position).sort((one, other) => other.share - one.share);
  const token = text.pieces[position] ? `“${isolated(oneLine(text.pieces[position]))}”` : "part of a character";
  byId("token-note").textContent =
    `Shaded: the tokens that ${nameOf(cell)} takes, by weight. Choose a token to see its experts on the map. ` +
    `In layer ${data.layers[rowOf(cell)]}, token ${position + 1} (${token}) goes to ` +
    `${routed.map((each) => `${nameOf(each.cell)} (${percent(each.share, 0)})`).join(", ") || "no expert"}.`;
}

function onKeys(group, targets, go) {
  group.addEventListener("keydown", (event) => {
    const target = targets()[event.key];
    if (target === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    go(target, true);
  });
}

function neighbouringCells() {
  const row = rowOf(view.cell), column = view.cell % data.experts;
  const within = (value, count) => Math.max(0, Math.min(count - 1, value));
  const at = (down, right) => within(row + down, data.layers.length) * data.experts + within(column + right, data.experts);
  return {
    ArrowLeft: at(0, -1), ArrowRight: at(0, 1), Home: at(0, -Infinity), End: at(0, Infinity),
    ArrowUp: at(-1, 0), ArrowDown: at(1, 0), PageUp: at(-8, 0), PageDown: at(8, 0),
  };
}

function neighbouringTokens() {
  const last = view.text.pieces.length - 1, back = Math.max(0, view.position - 1), on = Math.min(last, view.position + 1);
  const [ArrowLeft, ArrowRight] = getComputedStyle(tokens).direction === "rtl" ? [on, back] : [back, on];
  return { ArrowLeft, ArrowRight, ArrowUp: back, ArrowDown: on, Home: 0, End: last, Enter: view.position, " ": view.position };
}

function fillSettings() {
  const fill = (id, options) => byId(id).append(...options.map(([value, label]) => element("option", { value }, label)));
  fill("colouring", Object.entries(COLOURINGS).map(([name, each]) => [name, each.label]));
  fill("axis", [[-1, "all"], ...data.axes.entries()]);
  if (data.families.some((family) => family.is_module)) fill("marking", [["modules", "modules"]]);
  fill("marking", [["none", "no family"], ...data.families.map((each, index) => [index, `${each.name} (${each.verdict})`])]);
  const opening = (text) => `${isolated(text.axis)}: ${oneLine([...text.pieces.join("")].slice(0, 60).join(""))}`;
  if (sample) fill("text", sample.texts.map((text, index) => [index, opening(text)]));
}

function listen() {
  for (const id of ["colouring", "axis", "marking"]) byId(id).addEventListener("change", paint);
  byId("go").addEventListener("input", (event) => {
    const cell = cellNamed(event.target.value);
    if (cell !== null) chooseExpert(cell);
  });
  document.addEventListener("click", (event) => {
    const { cell, expert, token, text, position } = event.target.dataset ?? {};
    if (cell) chooseExpert(Number(cell), true);
    if (expert) chooseExpert(cellNamed(expert), true);
    if (text) chooseText(Number(text));
    if (token || text) chooseToken(Number(token ?? position), true);
  });
  map.addEventListener("mouseover", (event) => describe(Number(event.target.dataset.cell ?? view.cell)));
  map.addEventListener("mouseleave", () => describe(view.cell));
  onKeys(map, neighbouringCells, chooseExpert);
  if (!sample) return;
  onKeys(tokens, neighbouringTokens, chooseToken);
  byId("text").addEventListener("change", (event) => {
    chooseText(Number(event.target.value));
    shadeTokens();
    if (byId("colouring").value === "token") paint();
  });
}

// Paper cannot be unfolded.
function unfoldForPrint() {
  const folded = document.querySelectorAll("details:not([open])");
  for (const each of folded) each.open = true;
  addEventListener("afterprint", () => folded.forEach((each) => (each.open = false)), { once: true });
}

// The most selective member of a module, or else a critical expert, or else the most selective of all.
function firstChoice() {
  const members = markedFamilies().flatMap((family) => family.cells);
  const candidates = [members, data.critical, everyCell].find((each) => each.length);
  return candidates.reduce((best, cell) => (preferences[cell].lead > preferences[best].lead ? cell : best));
}

buildMap();
fillSettings();
if (sample) chooseText(Math.max(0, sample.texts.findIndex((text) => text.axis === data.axes[preferences[firstChoice()].axis])));
paint();
chooseExpert(firstChoice());
listen();
addEventListener("beforeprint", unfoldForPrint);
byId("explorer-view").hidden = false;
