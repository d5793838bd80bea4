// Builds the page from its data, and keeps the views in step.

const NUMBERS = ["own", "accumulated", "output_sqnr", "least", "greatest"];
const data = JSON.parse(byId("data").textContent, (key, value) =>
  (NUMBERS.includes(key) && typeof value === "string" ? Number(value) : value));

// Sizes, constants and what nothing reads would only clutter the picture.
const used = new Set(data.nodes.flatMap((node) => node.inputs));
const nodes = data.nodes.filter((node) =>
  node.kind !== "size" && node.kind !== "constant" && (node.kind !== "input" || used.has(node.id)));
const nodeById = new Map(nodes.map((node) => [node.id, node]));
nodes.forEach((node, index) => {
  const words = [node.name, node.op, node.mode, node.kernel, ...node.fused, ...node.notes];
  Object.assign(node, { index, label: visible(node.name), words: visible(words.join(" ")).toLowerCase(), readers: [] });
  node.sources = node.inputs.map((id) => nodeById.get(id)).filter(Boolean);
  for (const source of node.sources) source.readers.push(node);
});

const OP_COLUMNS = [
  { title: "#", value: (node) => node.index, format: String, help: "Running order" },
  { title: "Layer", value: (node) => node.name },
  { title: "Mode", value: (node) => node.mode },
  { title: "Own SQNR", value: (node) => node.own, format: show.decibels, help: "With the float model's input" },
  { title: "Accumulated", value: (node) => node.accumulated, format: show.decibels, help: "With all earlier errors" },
  { title: "Clipped", value: (node) => node.clipped, format: show.share, largeFirst: true, help: "Input beyond its range" },
  { title: "Time", value: (node) => node.ms, format: show.time, largeFirst: true },
  { title: "GMAC/s", value: (node) => node.rate, format: show.rate },
  { title: "Op", value: (node) => node.op },
  { title: "Result", value: show.result },
  { title: "MACs", value: (node) => node.macs || null, format: show.count, largeFirst: true },
  { title: "Kernel", value: (node) => node.kernel },
  { title: "Notes", value: (node) => node.notes.join("; ") },
];
const MODULE_COLUMNS = [
  { title: "Module", value: (row) => row.name },
  { title: "Total time", value: (row) => row.total_ms, format: show.time, largeFirst: true },
  { title: "MACs", value: (row) => row.macs || null, format: show.count, largeFirst: true },
  { title: "GMAC/s", value: (row) => row.gmacs_per_second, format: show.rate },
];

function showTiles(figures, worst) {
  const tile = (label, value, detail, attributes = { class: "tile" }) =>
    make("div", attributes, label, make("b", {}, value), detail);
  const ratio = (before, after, better, worse) =>
    (before >= after ? `${(before / after).toFixed(1)}\u00d7 ${better}` : `${(after / before).toFixed(1)}\u00d7 ${worse}`);
  const { float_bytes, int8_bytes, float_ms, int8_ms } = figures, spent = data.msByKind;
  const inside = spent.int8 / Object.values(spent).reduce((a, b) => a + b);
  fill(byId("tiles"), {}, [
    tile("Size", ratio(float_bytes, int8_bytes, "smaller", "larger"), `${show.bytes(float_bytes)} \u2192 ${show.bytes(int8_bytes)}`),
    tile("Speed", ratio(float_ms, int8_ms, "faster", "slower"), `${show.time(float_ms)} \u2192 ${show.time(int8_ms)}`),
    tile("Output SQNR", show.decibels(figures.output_sqnr) || "none", "against float"),
    tile("MACs in int8", show.share(figures.int8_share), `int8 ops take ${show.share(inside)} of the time`),
    worst && tile(`Worst layer, at ${show.decibels(worst.own)}. This line keeps it in float:`, worst.label,
      make("code", {}, worst.fix), { class: "tile wide", title: worst.fix, onclick: () => select(worst) }),
  ]);
}

function showDetails(node) {
  const joined = (...parts) => parts.filter(Boolean).join(", ");
  const facts = {
    Op: joined(node.op, node.mode, node.kernel),
    Why: node.notes.join("; "),
    SQNR: known(node.own) && `${show.decibels(node.own)} own, ${show.decibels(node.accumulated)} accumulated`,
    Cost: joined(show.time(node.ms), node.macs && `${show.count(node.macs)} MACs`, node.rate && `${show.rate(node.rate)} GMAC/s`),
    Result: joined(show.result(node) + (data.figures && node.shape ? " on the example" : ""), known(node.scale) && `scale ${show.number(node.scale)}, zero point ${node.zero_point}`),
    Fused: node.fused_into ? `into ${nodeById.get(node.fused_into).name}` : node.fused.join(", "),
    Settings: node.settings,
  };
  const lines = Object.entries(facts).filter(([, text]) => text).map(([term, text]) => [term, visible(text)]);
  if (node.fix) lines.push(["To float", make("code", {}, node.fix)]);
  const list = make("dl", {}, lines.flatMap(([term, content]) => [make("dt", {}, term), make("dd", {}, content)]));
  byId("details").replaceChildren(
    make("div", { class: "facts" }, make("h2", {}, node.label), list),
    make("div", {}, (node.histograms ?? []).map(histogramFigure)));
}

let selected, matches = nodes;
const graph = new GraphView(byId("graph"), nodes, (node) => select(node, false));
const strip = new Strip(byId("strip"), nodes, select);
const opTable = new Table(nodes, OP_COLUMNS, select);
const moduleTable = new Table(data.modules ?? [], MODULE_COLUMNS, (row) => {
  byId("search").value = row.name === "(model)" ? "" : visible(row.name);
  search();
  openTab("Layers");
});
const ranges = make("div", { id: "ranges" });
const rangeFigures = new Map();

function redraw(state) {
  for (const view of [graph, strip]) view.update(state);
}

function select(node, bringIntoView = true) {
  selected = node;
  if (bringIntoView) graph.centre(node);
  redraw({ selected });
  opTable.mark(node);
  showDetails(node);
}

function search() {
  const terms = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const fits = (words) => terms.every((term) => words.includes(term));
  matches = nodes.filter((node) => fits(node.words));
  const found = new Set(matches);
  redraw({ matches: found });
  opTable.filter((node) => found.has(node));
  moduleTable.filter((row) => fits(visible(row.name).toLowerCase()));
  for (const [figure, node] of rangeFigures) figure.hidden = !found.has(node);
  const count = matches.length ? `${matches.length} of ${nodes.length}; Enter for the next` : "No match";
  byId("matches").textContent = terms.length ? count : "";
  const named = matches.find((node) => node.label.toLowerCase() === terms.join(" "));
  if (terms.length && matches.length) select(named ?? matches.find((node) => node.kind === "op") ?? matches[0]);
}

function stepThrough(list, step) {
  if (list.length) select(list.at((list.indexOf(selected) + step) % list.length));
}

function drawRanges() {
  for (const node of nodes) {
    for (const histogram of node.histograms ?? []) {
      const figure = fill(histogramFigure(histogram), { onclick: () => select(node) }, []);
      figure.hidden = !matches.includes(node);
      rangeFigures.set(figure, node);
      ranges.append(figure);
    }
  }
}

const panels = { Layers: opTable.element };
if (nodes.some((node) => node.histograms?.length)) panels.Ranges = ranges;
if (data.modules) panels.Modules = moduleTable.element;
byId("panels").append(...Object.values(panels));
const openTab = choice(byId("tabs"), Object.keys(panels), (label) => {
  if (label === "Ranges" && !rangeFigures.size) drawRanges();
  for (const [name, panel] of Object.entries(panels)) panel.hidden = name !== label;
});

const colourings = colouringsFor(nodes);
const colourBy = choice(byId("colourings"), Object.keys(colourings), (label) => {
  redraw({ colouring: colourings[label] });
  byId("legend").replaceChildren(...colourings[label].legend());
});

byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && stepThrough(matches, event.shiftKey ? -1 : 1));
byId("graph").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  stepThrough(matches, step);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").focus();
});
byId("zoom-in").addEventListener("click", () => graph.zoom(1.4));
byId("zoom-out").addEventListener("click", () => graph.zoom(1 / 1.4));
byId("zoom-fit").addEventListener("click", () => graph.fit());

const worst = nodes.find((node) => node.name === data.worst && node.fix);
byId("about").textContent = data.about;
byId("tiles").hidden = !data.figures;
if (data.figures) showTiles(data.figures, worst);
openTab("Layers");
colourBy(Object.keys(colourings)[0]);
opTable.sortBy(colourings.Error ? "Own SQNR" : "#");
moduleTable.sortBy("Total time");
select(worst ?? nodes[0]);
