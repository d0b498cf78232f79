// Ways to colour the map. Each gives a legend, and for a cell its colour and the same in words.
const BLUE = "#005a8e", RED = "#c04a00", UNKNOWN = "#e3e3e3";
const AXIS_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#5b3f99", "#8c8400", "#56B4E9"];
const MOST_AXES_NAMED = 24;

const axisColour = (axis) => AXIS_COLOURS[axis] ?? `hsl(${Math.round(axis * 137.5) % 360} 60% 42%)`;
const shade = (colour, strength) => `color-mix(in srgb, ${colour} ${Math.round(100 * Math.min(1, strength))}%, #f7f7f7)`;
const swatch = (colour, label) => element("span", {}, element("i", { style: `background: ${colour}` }), isolated(label));

function ramp(low, high, from = shade(BLUE, 0), to = BLUE) {
  const style = `background: linear-gradient(to right, ${from}, ${to})`;
  return element("span", {}, low, element("i", { class: "ramp", style }), high);
}

// For each cell, the axis that uses it most, and its rate there less the mean of the other axes' rates.
const preferences = everyCell.map((cell) => {
  const own = ratesOf(cell), most = largest(own), total = own.reduce((sum, each) => sum + each);
  return { axis: own.indexOf(most), rate: most, lead: most - (total - most) / Math.max(1, own.length - 1) };
});

function byAxis() {
  const top = largest(preferences.map((each) => each.lead)) || 1;
  const named = data.axes.length <= MOST_AXES_NAMED ? data.axes : [];
  return {
    caption: `The axis with the highest rate. Full colour: ${percent(top, 0)} of tokens more than the other axes' mean.`,
    legend: named.map((name, axis) => swatch(axisColour(axis), name)),
    colour: (cell) => shade(axisColour(preferences[cell].axis), preferences[cell].lead / top),
    words(cell) {
      const { axis, rate } = preferences[cell];
      return rate ? `used most by ${isolated(data.axes[axis])}, on ${percent(rate)} of its tokens` : "never used";
    },
  };
}

function byValue(caption, values, format, scale = (value) => value) {
  const top = largest(values) || 1;
  return {
    caption,
    legend: [ramp(format(0), format(top))],
    colour: (cell) => shade(BLUE, scale(values[cell]) / scale(top)),
    words: (cell) => format(values[cell]),
  };
}

// One axis's value, or with none chosen the mean of all.
const onAxis = (values, axis) => values[axis] ?? values.reduce((sum, each) => sum + each) / values.length;
const where = (axis) => (axis < 0 ? "as the mean of all axes" : `on ${isolated(data.axes[axis])}`);

function byRate({ axis }) {
  const values = everyCell.map((cell) => onAxis(ratesOf(cell), axis));
  return byValue(`The share of tokens routed to each expert, ${where(axis)}.`, values, percent);
}

function byEffect({ axis }) {
  const effects = everyCell.map(effectsOf), values = effects.map((each) => onAxis(each.values, axis));
  // A critical expert would leave every other cell white.
  const sizes = values.map(Math.abs);
  const top = largest(sizes.filter((_, cell) => !data.critical.includes(cell))) || largest(sizes) || 1;
  let source = 'Only screened experts and those with a card were ablated; method = "causal" covers all.';
  if (causal) source = data.effect_is_exact ? "" : "Most values are estimates.";
  const legend = [ramp(nats(-top), nats(top), BLUE, `${shade(RED, 0)}, ${RED}`)];
  return {
    caption: `The rise in NLL from ablating each expert alone, in nats a token, ${where(axis)}. ${source}`,
    legend: causal ? legend : [...legend, swatch(UNKNOWN, "not measured")],
    colour: (cell) => (Number.isNaN(values[cell]) ? UNKNOWN : shade(values[cell] < 0 ? BLUE : RED, sizes[cell] / top)),
    words(cell) {
      if (Number.isNaN(values[cell])) return "not measured";
      return `${nats(values[cell])} nats${effects[cell].source === "estimate" ? ", estimated" : ""}`;
    },
  };
}

function byOutput() {
  const caption = "Each expert's largest output, as a multiple of its layer's median, on a logarithmic scale.";
  return byValue(caption, outputs, (value) => `${value.toFixed(1)}×`, Math.log1p);
}

function byFirstToken() {
  return byValue(`The weight at a text's first token, in a sample of texts.`, sample.first, percent);
}

function byToken({ text, position }) {
  const routed = data.layers.flatMap((_, row) => choices(row, text.start + position));
  const shares = new Map(routed.map((each) => [each.cell, each.share])), top = largest([...shares.values()]) || 1;
  return {
    caption: `The experts that token ${position + 1} of the text below is routed to, by weight.`,
    legend: [ramp("0%", percent(top, 0), shade(BLUE, 0.2)), swatch(shade(BLUE, 0), "not chosen")],
    colour: (cell) => shade(BLUE, shares.has(cell) ? 0.2 + (0.8 * shares.get(cell)) / top : 0),
    words: (cell) => (shares.has(cell) ? `${percent(shares.get(cell), 0)} of this token's weight` : "not chosen"),
  };
}

const COLOURINGS = {
  axis: { label: "axis", make: byAxis },
  rate: { label: "routing", make: byRate, takesAxis: true },
  effect: { label: "effect", make: byEffect, takesAxis: true },
  output: { label: "output size", make: byOutput },
  ...(sample && {
    first: { label: "first tokens", make: byFirstToken },
    token: { label: "the chosen token", make: byToken },
  }),
};
