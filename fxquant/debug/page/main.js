// Builds the page from its data, and keeps the views in step.

const NUMBERS = ["effect", "own", "accumulated", "least", "greatest"];
const data = JSON.parse(byId("data").textContent, (key, value) =>
  ((NUMBERS.includes(key) || key.endsWith("sqnr")) && typeof value === "string" ? Number(value) : value));

// Sizes, constants and what nothing reads would only clutter the picture.
const used = new Set(data.nodes.flatMap((node) => node.inputs));
const nodes = data.nodes.filter((node) =>
  node.kind !== "size" && node.kind !== "constant" && (node.kind !== "input" || used.has(node.id)));
const nodeById = new Map(nodes.map((node) => [node.id, node]));
nodes.forEach((node, index) => {
  Object.assign(node, { index, label: visible(node.name), precision: precisionOf(node), readers: [] });
  node.sources = node.inputs.map((id) => nodeById.get(id)).filter(Boolean);
  for (const source of node.sources) source.readers.push(node);
});

function precisionOf(node) {
  if (node.kind !== "op") return node.kind === "observer" ? "rounding" : node.kind;
  const { mode } = nodeById.get(node.fused_into) ?? node;
  return { float: "float", auto: "undecided" }[mode] ?? "int8";
}

const effectText = (effect, node) => (node.is_estimate ? "~" : "") + show.decibels(effect);
const channelsText = (output) => output.worst_channels.map(({ index, sqnr }) => `${index} (${show.decibels(sqnr)})`).join(", ");

const OP_COLUMNS = [
  { title: "#", value: (node) => node.index, format: String, help: "Running order" },
  { title: "Layer", value: (node) => node.name, isName: true },
  { title: "Mode", value: (node) => node.mode },
  { title: "Effect", value: (node) => node.effect, format: effectText, help: "The output's SQNR if only this layer is quantized; ~ marks an estimate" },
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
  { title: "Module", value: (row) => row.name, isName: true },
  { title: "Total time", value: (row) => row.total_ms, format: show.time, largeFirst: true },
  { title: "MACs", value: (row) => row.macs || null, format: show.count, largeFirst: true },
  { title: "GMAC/s", value: (row) => row.gmacs_per_second, format: show.rate },
];
const OUTPUT_COLUMNS = [
  { title: "Output", value: (output) => output.name, isName: true },
  { title: "SQNR", value: (output) => output.sqnr, format: show.decibels },
  { title: "In what varies", value: (output) => output.varying_sqnr, format: show.decibels, help: "Without each channel's mean" },
  { title: "Median channel", value: (output) => output.median_channel_sqnr, format: show.decibels },
  { title: "Axis", value: (output) => output.channel_axis, format: orBlank(String), help: "That of the channels" },
  { title: "Worst channels", value: channelsText },
];

function showTiles(figures, worst) {
  const tile = (label, value, detail) => make("div", { class: "tile" }, label, make("b", {}, value), detail);
  const ratio = (before, after, better, worse) =>
    (before >= after ? `${(before / after).toFixed(1)}\u00d7 ${better}` : `${(after / before).toFixed(1)}\u00d7 ${worse}`);
  const { float_bytes, int8_bytes, float_ms, int8_ms } = figures, spent = data.msByKind;
  const inside = spent.int8 / Object.values(spent).reduce((a, b) => a + b);
  fill(byId("tiles"), {}, [
    tile("Size", ratio(float_bytes, int8_bytes, "smaller", "larger"), `${show.bytes(float_bytes)} \u2192 ${show.bytes(int8_bytes)}`),
    tile("Speed", ratio(float_ms, int8_ms, "faster", "slower"), `${show.time(float_ms)} \u2192 ${show.time(int8_ms)}`),
    tile("Output SQNR", show.decibels(figures.output_sqnr) || "none", outputsRemark()),
    tile("MACs in int8", show.share(figures.int8_share), `${show.share(inside)} of the time`),
    worst && make("div", { class: "tile wide" },
      known(worst.effect) ? `Worst layer, with an effect of ${show.decibels(worst.effect)}` : `Worst layer, at ${show.decibels(worst.own)}`,
      make("button", { class: "link", onclick: () => follow(worst) }, keepingEnd(worst.label)), copyable("To float", worst.fix)),
  ]);
}

/** One figure for all outputs can hide a small one, or a channel, that is far worse. */
function outputsRemark() {
  const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity), outputs = data.outputs ?? [];
  const [what, sqnr] = outputs.length > 1
    ? ["output", least(outputs.map((output) => output.sqnr))]
    : ["channel", least(outputs.flatMap((output) => output.worst_channels.map((channel) => channel.sqnr)))];
  if (sqnr === Infinity) return "against float";
  return make("button", { class: "link", onclick: () => openTab("Outputs") }, `worst ${what} ${show.decibels(sqnr)}`);
}

function showDetails(node) {
  const joined = (...parts) => visible(parts.filter(Boolean).join(", "));
  const links = (others) => others.length &&
    others.map((other) => make("button", { class: "link", onclick: () => follow(other) }, keepingEnd(other.label)));
  const facts = {
    Op: joined(node.op, node.mode, node.kernel),
    Why: visible(node.notes.join("; ")),
    SQNR: known(node.own) && joined(known(node.effect) && `${effectText(node.effect, node)} effect`,
      `${show.decibels(node.own)} own`, known(node.accumulated) && `${show.decibels(node.accumulated)} accumulated`),
    Inputs: links(node.sources),
    Readers: links(node.readers),
    Cost: joined(show.time(node.ms), node.macs && `${show.count(node.macs)} MACs`, node.rate && `${show.rate(node.rate)} GMAC/s`),
    Result: joined(show.result(node), known(node.scale) && `scale ${show.number(node.scale)}, zero point ${node.zero_point}`),
    Fused: joined(...(node.fused_into ? [`into ${nodeById.get(node.fused_into).name}`] : node.fused)),
    Settings: joined(node.settings),
  };
  const lines = Object.entries(facts).filter(([, content]) => content);
  const list = make("dl", {}, lines.flatMap(([term, content]) => [make("dt", {}, term), make("dd", {}, content)]));
  byId("details").replaceChildren();
  fill(byId("details"), {}, [
    keepingEnd(node.label, "h2"),
    node.fix && copyable("To float", node.fix),
    make("div", { class: "body" }, list, make("div", {}, (node.histograms ?? []).map(histogramFigure))),
  ]);
}

let selected, tab, scope = null, matches = nodes;
const graph = new GraphView(byId("graph"), nodes, (node) => select(node, false));
const strip = new Strip(byId("strip"), nodes, select);
const opTable = new Table(nodes, OP_COLUMNS, select);
const outputTable = new Table(data.outputs ?? [], OUTPUT_COLUMNS);
const moduleTable = new Table(data.modules ?? [], MODULE_COLUMNS, (row) => {
  visit(() => showView({ query: "", scope: row.name === "(model)" ? null : row.name, tab: "Layers" }));
  opTable.rows.get(selected)?.focus();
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
  const query = new Query(byId("search").value, scope);
  const ranks = new Map(nodes.map((node) => [node, query.rank(node)]).filter(([, rank]) => known(rank)));
  matches = [...ranks.keys()].sort((a, b) => ranks.get(a) - ranks.get(b));
  redraw({ matches: new Set(matches) });
  opTable.filter((node) => ranks.get(node));
  moduleTable.filter((row) => (query.fits(row.name) ? 0 : null));
  for (const [figure, node] of rangeFigures) figure.hidden = !ranks.has(node);
  const count = matches.length ? `${matches.length} of ${nodes.length}` : "No match";
  byId("matches").textContent = query.isEmpty ? "" : count;
  byId("scope").hidden = scope === null;
  byId("scope").replaceChildren("in", keepingEnd(visible(scope ?? "")), "\u00d7");
  if (query.isEmpty || !matches.length) return opTable.mark(selected);
  select(matches.find((node) => node.kind === "op" && ranks.get(node) === ranks.get(matches[0])) ?? matches[0]);
}

const currentView = () => ({ query: byId("search").value, scope, tab, index: selected.index });

function showView(view) {
  [byId("search").value, scope] = [view.query, view.scope];
  openTab(view.tab);
  search();
  if (known(view.index)) select(nodes[view.index]);
}

/** A change of view that the browser's Back button undoes. */
function visit(change) {
  history.replaceState(currentView(), "");
  change();
  history.pushState(currentView(), "");
}

function follow(node) {
  visit(() => (matches.includes(node) ? select(node) : showView({ query: "", scope: null, tab, index: node.index })));
  if (document.activeElement === document.body) byId("details").focus(); // the link that had the focus is gone
}

function stepThrough(list, step) {
  if (list.length) select(list.at((list.indexOf(selected) + step) % list.length));
}

function drawRanges() {
  for (const node of nodes) {
    for (const histogram of node.histograms ?? []) {
      const figure = fill(histogramFigure(histogram), pressable(() => select(node)), []);
      figure.hidden = !matches.includes(node);
      rangeFigures.set(figure, node);
      ranges.append(figure);
    }
  }
}

const panels = { Layers: opTable.element };
if (data.outputs?.length) panels.Outputs = outputTable.element;
if (nodes.some((node) => node.histograms?.length)) panels.Ranges = ranges;
if (data.modules) panels.Modules = moduleTable.element;
byId("panels").append(...Object.values(panels));
const openTab = choice(byId("tabs"), Object.keys(panels), (label) => {
  tab = label;
  if (label === "Ranges" && !rangeFigures.size) drawRanges();
  for (const [name, panel] of Object.entries(panels)) panel.hidden = name !== label;
  if (label === "Layers") opTable.mark(selected);
});

const colourings = colouringsFor(nodes);
const colourBy = choice(byId("colourings"), Object.keys(colourings), (label) => {
  redraw({ colouring: colourings[label] });
  byId("legend").replaceChildren(...colourings[label].legend());
});

byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => event.key === "Enter" && stepThrough(matches, event.shiftKey ? -1 : 1));
byId("scope").addEventListener("click", () => {
  visit(() => showView({ ...currentView(), scope: null }));
  byId("search").focus();
});
window.addEventListener("popstate", ({ state }) => state && showView(state));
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
for (const title of ["#", "Own SQNR", "Effect"]) opTable.sortBy(title); // each breaks the ties of the next
outputTable.sortBy("In what varies");
moduleTable.sortBy("Total time");
select(worst ?? nodes[0]);
