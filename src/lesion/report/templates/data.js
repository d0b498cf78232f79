// The explorer's data, as report/explorer.py lays it out. A cell is row * experts + expert.
const data = JSON.parse(document.getElementById("explorer-data").textContent);
const cellCount = data.layers.length * data.experts;
const everyCell = Array.from({ length: cellCount }, (_, cell) => cell);

function bytes(encoded) {
  const text = atob(encoded), found = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) found[at] = text.charCodeAt(at);
  return found;
}

function halves(encoded) {
  return new Float32Array(new Uint16Array(bytes(encoded).buffer)).map((bits) => {
    const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
    const size = exponent ? 2 ** (exponent - 15) * (1 + fraction) : 2 ** -14 * fraction;
    return bits >> 15 ? -size : size;
  });
}

const rates = halves(data.rate), outputs = halves(data.output), causal = data.effect && halves(data.effect);
const ablated = new Map(data.ablated.map((each) => [each.cell, each]));
const sample = data.sample && {
  texts: data.sample.texts,
  experts: data.experts < 256 ? bytes(data.sample.experts) : new Uint16Array(bytes(data.sample.experts).buffer),
  shares: bytes(data.sample.shares),
  first: halves(data.sample.first),
  later: halves(data.sample.later),
  tokens: 0,
};
for (const text of sample?.texts ?? []) {
  text.start = sample.tokens;
  sample.tokens += text.pieces.length;
}

const rowOf = (cell) => Math.floor(cell / data.experts);
const nameOf = (cell) => `${data.layers[rowOf(cell)]}.${cell % data.experts}`;
const ratesOf = (cell) => data.axes.map((_, axis) => rates[axis * cellCount + cell]);

function cellNamed(name) {
  const [, layer, expert] = /^\s*(\d+)\.(\d+)\s*$/.exec(name) ?? [];
  const row = data.layers.indexOf(Number(layer));
  return row >= 0 && Number(expert) < data.experts ? row * data.experts + Number(expert) : null;
}

// By axis, with NaN where nothing was measured. Estimates are never mixed with ablations in one expert's figures.
function effectsOf(cell) {
  const exact = ablated.get(cell);
  if (exact && (exact.card !== null || !causal || !exact.effects.includes(null))) {
    return { values: exact.effects.map((each) => each ?? NaN), source: exact.card === null ? "screen" : "exact" };
  }
  if (!causal) return { values: data.axes.map(() => NaN), source: null };
  const values = data.axes.map((_, axis) => causal[axis * cellCount + cell]);
  return { values, source: data.effect_is_exact ? "exact" : "estimate" };
}

// The experts of one of the sample's tokens in one layer.
function choices(row, token) {
  const first = (row * sample.tokens + token) * data.active, found = [];
  for (let slot = first; slot < first + data.active; slot++) {
    const expert = sample.experts[slot];
    if (expert < data.experts) found.push({ cell: row * data.experts + expert, share: sample.shares[slot] / 255 });
  }
  return found;
}

// Undefined where the token is not routed to the expert.
const shareOf = (cell, token) => choices(rowOf(cell), token).find((each) => each.cell === cell)?.share;

const percent = (value, digits = 1) => `${(100 * value).toFixed(digits)}%`;
const nats = (value) => (Number.isNaN(value) ? "" : value.toFixed(Math.abs(value) < 0.1 ? 3 : 2).replace(/^-(0\.0+)$/, "$1"));
const oneLine = (text) => text.replaceAll("\r", "").replaceAll("\n", "↵").replaceAll("\t", "→");
const isolated = (text) => `\u2068${text}\u2069`;
const largest = (values) => values.reduce((most, each) => (each > most ? each : most), 0);

// Strings among the children become text nodes, so users' text is never parsed.
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}
