// Colour scales, the strip of all ops, and histograms.

const UNMEASURED = "#f1f2f4";
const REDS = [[255, 247, 232], [253, 200, 130], [236, 112, 60], [160, 20, 28]];
const BLUES = [[240, 246, 254], [170, 203, 238], [76, 132, 206], [22, 52, 124]];
const PRECISIONS = { int8: "#b9e2c8", float: "#fbd9a5", undecided: "#cfdcea", rounding: "#d8d2f2" };

function mix(stops, level) {
  const position = level * (stops.length - 1), index = Math.min(Math.floor(position), stops.length - 2);
  const parts = stops[index].map((part, i) => Math.round(part + (stops[index + 1][i] - part) * (position - index)));
  return `rgb(${parts})`;
}

/** `level` gives 0 to 1 for a node, or null if it was not measured. */
function ramp(stops, level, figure, labels) {
  const gradient = `background: linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
  return {
    figure,
    height: (node) => level(node) ?? 0,
    colour: (node) => (known(level(node)) ? mix(stops, level(node)) : UNMEASURED),
    bar: (node) => mix(stops, 0.2 + 0.8 * (level(node) ?? 0)),
    isDark: (node) => level(node) > 0.66,
    legend: () => [labels[0], make("i", { class: "ramp", style: gradient }), labels[1]],
  };
}

function colouringsFor(nodes) {
  const colourings = {};
  const hasEffects = nodes.some((node) => Number.isFinite(node.effect));
  const [key, label, poor] = hasEffects ? ["effect", "effect on the output", 30] : ["own", "own SQNR", 20];
  if (nodes.some((node) => known(node[key]))) {
    const lowest = nodes.map((node) => node[key]).filter(Number.isFinite).reduce((a, b) => Math.min(a, b), poor);
    const [best, worst] = [poor + 30, Math.floor(lowest)];
    const level = (node) => (known(node[key]) ? clamp((best - node[key]) / (best - worst), 0, 1) : null);
    colourings.Error = ramp(REDS, level, (node) => show.decibels(node[key]), [`${label} ${best} dB`, `${worst} dB`]);
  }
  const slowest = nodes.reduce((most, node) => Math.max(most, node.ms ?? 0), 0);
  if (slowest) {
    const level = (node) => (known(node.ms) ? node.ms / slowest : null);
    colourings.Time = ramp(BLUES, level, (node) => show.time(node.ms), ["self time 0", show.time(slowest)]);
  }
  const most = nodes.reduce((most, node) => Math.max(most, node.macs), 1);
  const colour = (node) => PRECISIONS[node.precision] ?? UNMEASURED;
  const present = Object.entries(PRECISIONS).filter(([name]) => nodes.some((node) => node.precision === name));
  colourings.Precision = {
    figure: (node) => (node.shape ?? []).join("\u00d7"),
    height: (node) => 0.2 + (0.8 * node.macs) / most,
    colour,
    bar: colour,
    isDark: () => false,
    legend: () => [
      "height is MACs",
      ...present.flatMap(([name, fill]) => [make("i", { style: `background: ${fill}` }), name]),
    ],
  };
  return colourings;
}

/** A bar for each op in running order: the whole model at a glance, however long it is. */
class Strip {
  constructor(canvas, nodes, onSelect) {
    Object.assign(this, { canvas, nodes, matches: new Set(nodes) });
    canvas.addEventListener("click", (event) => onSelect(this.nodeAt(event.offsetX)));
    canvas.addEventListener("mousemove", (event) => (canvas.title = this.nodeAt(event.offsetX).label));
    window.addEventListener("resize", () => this.update({}));
  }

  /** Where bars are too thin to aim at, the tallest one nearby. */
  nodeAt(x) {
    const perPixel = this.nodes.length / this.canvas.clientWidth, reach = Math.floor(3 * perPixel);
    const index = clamp(Math.floor(x * perPixel), 0, this.nodes.length - 1), { height } = this.colouring;
    return this.nodes.slice(Math.max(index - reach, 0), index + reach + 1).reduce((a, b) => (height(b) > height(a) ? b : a));
  }

  /** Any of `colouring`, `selected` and `matches`. */
  update(state) {
    const { canvas, nodes, colouring, selected, matches } = Object.assign(this, state);
    const [width, height, pen] = [canvas.clientWidth, canvas.clientHeight - 6, canvas.getContext("2d")];
    [canvas.width, canvas.height] = [width * devicePixelRatio, (height + 6) * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    const pitch = width / nodes.length, barWidth = Math.max(0.86 * pitch, 3), middle = (node) => (node.index + 0.5) * pitch;
    // Bars of a long model overlap rather than vanish, so those that matter most are drawn last.
    const weight = (node) => colouring.height(node) + 2 * matches.has(node);
    for (const node of colouring ? [...nodes].sort((a, b) => weight(a) - weight(b)) : []) {
      const rise = Math.max(colouring.height(node) * height, 1);
      pen.fillStyle = matches.has(node) ? colouring.bar(node) : UNMEASURED;
      pen.fillRect(middle(node) - barWidth / 2, height - rise, barWidth, rise);
    }
    const markWidth = Math.max(barWidth, 10);
    pen.fillStyle = getComputedStyle(canvas).color;
    if (selected) pen.fillRect(middle(selected) - markWidth / 2, height + 2, markWidth, 3);
  }
}

/** Counts are on a log scale, since the few values in the tails are what a range is chosen by. */
function histogramFigure(histogram) {
  const { counts, start, stop, low, high, step } = histogram, [width, height] = [256, 88];
  const x = (value) => (width * (value - start)) / (stop - start), binWidth = width / counts.length;
  const top = Math.log1p(Math.max(...counts)) || 1, total = counts.reduce((a, b) => a + b, 0);
  const bars = { kept: "", clipped: "" };
  counts.forEach((count, bin) => {
    const left = bin * binWidth, isOutside = left + binWidth < x(low - step / 2) || left > x(high + step / 2);
    const rise = ((height - 4) * Math.log1p(count)) / top;
    if (count) bars[isOutside ? "clipped" : "kept"] += `M${left.toFixed(1)},${height}v${-rise.toFixed(1)}h${binWidth}V${height}z`;
  });
  const seen = total ? `values ${show.number(histogram.least)} to ${show.number(histogram.greatest)}, ` : "";
  return make("figure", { title: "Log counts. The dashed lines are the chosen range." },
    make("figcaption", {}, keepingEnd(visible(histogram.name), "b"),
      total ? `${seen}${show.share(histogram.clipped / total)} clipped` : "no finite values"),
    draw("svg", { viewBox: `0 0 ${width} ${height + 18}`, role: "img" },
      draw("rect", { class: "range", x: x(low), width: x(high) - x(low), height }),
      Object.entries(bars).map(([name, d]) => draw("path", { class: name, d })),
      draw("path", { class: "limit", d: `M${x(low)},0v${height + 3}M${x(high)},0v${height + 3}` }),
      [low, high].map((end) => draw("text", { x: x(end), y: height + 15 }, show.number(end)))));
}
