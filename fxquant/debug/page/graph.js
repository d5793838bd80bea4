// The graph runs top to bottom. Nodes are centred row by row, and an edge that skips rows takes a lane on the right.

const NODE = { width: 222, height: 38, pitchX: 232, pitchY: 56, lane: 9 };
const LEAST_SCALE = 0.08; // any smaller, and nodes are specks; the strip shows a long model whole

function layOut(nodes) {
  // A model that keeps its class has graphs and lone layers that no edge joins. Each goes below the one before.
  let top = 0, bottom = 0;
  for (const node of nodes) {
    node.row = Math.max(top, ...node.sources.map((source) => source.row + 1));
    bottom = Math.max(bottom, node.row + 1);
    if (node.kind === "output" || !(node.sources.length || node.readers.length)) top = bottom;
  }
  // An input, and the work on it alone, goes just above its first reader.
  for (const node of [...nodes].reverse()) {
    const isSide = node.sources.every((source) => source.readers.length === 1);
    if (isSide && node.readers.length) node.row = Math.min(...node.readers.map((reader) => reader.row)) - 1;
  }
  const rows = [];
  for (const node of nodes) (rows[node.row] ??= []).push(node);
  const pull = (node) => node.sources.reduce((sum, source) => sum + source.x / node.sources.length, 0);
  rows.forEach((row, index) => {
    row.sort((a, b) => pull(a) - pull(b)).forEach((node, place) => {
      node.x = (place - (row.length - 1) / 2) * NODE.pitchX;
      node.y = index * NODE.pitchY;
    });
  });
  // Short skips choose first, so that they nest inside long ones. A value's readers share one lane.
  const taken = Array.from(rows, (row) => ((row ?? []).length * NODE.pitchX) / 2);
  const end = (node) => Math.max(node.row + 1, ...node.readers.map((reader) => reader.row));
  for (const node of [...nodes].sort((a, b) => end(a) - a.row - (end(b) - b.row))) {
    node.lane = taken.slice(node.row + 1, end(node)).reduce((a, b) => Math.max(a, b), 0) + NODE.lane;
    taken.fill(node.lane, node.row + 1, end(node));
  }
  return { halfWidth: taken.reduce((a, b) => Math.max(a, b), NODE.width), height: rows.length * NODE.pitchY };
}

function edgePath(from, to) {
  const top = from.y + NODE.height / 2, bottom = to.y - NODE.height / 2, gap = (NODE.pitchY - NODE.height) / 2;
  if (to.row === from.row + 1) return `M${from.x},${top}C${from.x},${bottom} ${to.x},${top} ${to.x},${bottom}`;
  const corner = (x1, y1, x2, y2) => `Q${x1},${y1} ${x2},${y2}`;
  const [leave, arrive] = [from, to].map((node) => Math.min(node.x + NODE.width / 3, from.lane - 2 * gap));
  return [
    `M${leave},${top}`, corner(leave, top + gap, leave + gap, top + gap),
    `H${from.lane - gap}`, corner(from.lane, top + gap, from.lane, top + 2 * gap),
    `V${bottom - 2 * gap}`, corner(from.lane, bottom - gap, from.lane - gap, bottom - gap),
    `H${arrive + gap}`, corner(arrive, bottom - gap, arrive, bottom),
  ].join("");
}

/** The end of a long name tells layers apart; the start is much the same for all. */
const tail = (text, most) => ([...text].length > most ? `\u2026${[...text].slice(1 - most).join("")}` : text);
const head = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}\u2026` : text);

/** Only what is in sight is drawn, so a long model costs no more than a short one. */
class GraphView {
  constructor(svg, nodes, onSelect) {
    Object.assign(this, { svg, nodes, onSelect, matches: new Set(nodes), view: { x: 0, y: 0, scale: 1 } });
    this.extent = layOut(nodes);
    this.edges = nodes.flatMap((to) => to.sources.map((from) => ({ from, to, d: edgePath(from, to) })));
    this.canvas = svg.appendChild(draw("g"));
    this.listen();
  }

  /** Any of `colouring`, `selected` and `matches`. */
  update(state) {
    Object.assign(this, state, { drawn: null });
    this.moveTo({});
  }

  drawAround(y, reach) {
    if (!this.colouring || (this.drawn && this.drawn[0] <= y - reach && y + reach <= this.drawn[1])) return;
    const [top, bottom] = (this.drawn = [y - 2 * reach, y + 2 * reach]);
    // Edges share lanes, so those of the selected node are drawn last.
    const isNear = ({ from, to }) => from === this.selected || to === this.selected;
    const edges = this.edges.filter(({ from, to }) => to.y >= top && from.y <= bottom).sort((a, b) => isNear(a) - isNear(b))
      .map((edge) => draw("path", { class: isNear(edge) ? "edge near" : "edge", d: edge.d }));
    const shapes = this.nodes.filter((node) => node.y >= top && node.y <= bottom).map((node) => this.shape(node));
    this.canvas.replaceChildren(...edges, ...shapes);
  }

  shape(node) {
    const [left, top, { colouring }] = [-NODE.width / 2, -NODE.height / 2, this];
    const what = node.kind === "op" ? `${node.op} \u00b7 ${node.mode}` : node.op, figure = head(colouring.figure(node), 14);
    const marks = { node: true, selected: node === this.selected, dim: !this.matches.has(node), dark: colouring.isDark(node) };
    const box = { x: left, y: top, width: NODE.width, height: NODE.height, rx: node.kind === "op" ? 5 : 14 };
    return draw("g", {
      class: Object.keys(marks).filter((mark) => marks[mark]).join(" "),
      transform: `translate(${node.x},${node.y})`,
      onclick: () => this.dragged || this.onSelect(node),
    },
    draw("title", {}, node.label),
    draw("rect", { ...box, fill: colouring.colour(node) }),
    draw("text", { class: "name", x: left + 10, y: -3 }, tail(node.label, 27)),
    draw("text", { x: left + 10, y: 12 }, head(visible(what), 33 - figure.length)),
    draw("text", { class: "figure", x: -left - 10, y: 12 }, figure));
  }

  /** `x` and `y` are the point of the graph that lies in the middle of the pane. */
  moveTo(view) {
    const { halfWidth, height } = this.extent, { x, y, scale } = Object.assign(this.view, view);
    Object.assign(this.view, { x: clamp(x, -halfWidth, halfWidth), y: clamp(y, 0, height) });
    const [left, top] = [this.svg.clientWidth / 2 - this.view.x * scale, this.svg.clientHeight / 2 - this.view.y * scale];
    this.canvas.setAttribute("transform", `translate(${left},${top}) scale(${scale})`);
    this.svg.classList.toggle("far", scale < 0.3);
    this.drawAround(this.view.y, this.svg.clientHeight / 2 / scale + NODE.pitchY);
  }

  centre(node) {
    const scale = this.view.scale < 0.5 ? 1 : this.view.scale;
    const highest = Math.min(this.svg.clientHeight / 2 / scale - 1.3 * NODE.pitchY, this.extent.height / 2);
    const lowest = Math.max(this.extent.height - highest - NODE.pitchY, highest);
    this.moveTo({ x: node.x, y: clamp(node.y, highest, lowest), scale });
  }

  get fittingScale() {
    const { halfWidth, height } = this.extent;
    const scale = Math.min(this.svg.clientWidth / (2 * halfWidth + 40), this.svg.clientHeight / (height + 80));
    return clamp(scale, LEAST_SCALE, 1);
  }

  fit() {
    const scale = this.fittingScale, middle = (this.extent.height - NODE.pitchY) / 2;
    const slack = Math.max(middle + 40 - this.svg.clientHeight / 2 / scale, 0);
    this.moveTo({ x: 0, y: clamp(this.view.y, middle - slack, middle + slack), scale });
  }

  /** About the point that lies `dx` and `dy` pixels from the middle. */
  zoom(factor, dx = 0, dy = 0) {
    const { x, y, scale: before } = this.view, scale = clamp(before * factor, this.fittingScale / 1.5, 3);
    this.moveTo({ x: x + dx / before - dx / scale, y: y + dy / before - dy / scale, scale });
  }

  pan(dx, dy) {
    this.moveTo({ x: this.view.x + dx / this.view.scale, y: this.view.y + dy / this.view.scale });
  }

  listen() {
    this.svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      const box = this.svg.getBoundingClientRect(), unit = event.deltaMode ? 30 : 1;
      if (!event.ctrlKey && !event.metaKey) return this.pan(event.deltaX * unit, event.deltaY * unit);
      const factor = Math.exp(-clamp(event.deltaY * unit, -30, 30) / 100);
      this.zoom(factor, event.clientX - box.x - box.width / 2, event.clientY - box.y - box.height / 2);
    }, { passive: false });
    let last = null;
    this.svg.addEventListener("pointerdown", (event) => ([last, this.dragged] = [event, false]));
    window.addEventListener("pointerup", () => (last = null));
    window.addEventListener("pointermove", (event) => {
      if (!last) return;
      const [dx, dy] = [last.clientX - event.clientX, last.clientY - event.clientY];
      this.dragged ||= Math.hypot(dx, dy) > 4;
      if (!this.dragged) return;
      this.pan(dx, dy);
      last = event;
    });
    window.addEventListener("resize", () => this.moveTo({}));
  }
}
