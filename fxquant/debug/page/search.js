// Which ops a search finds, and which of them come first.

const folded = (texts) => visible(texts.join(" ")).toLowerCase();

class Query {
  /** `scope` is the name of a module, or null. */
  constructor(text, scope) {
    Object.assign(this, { terms: text.toLowerCase().split(/\s+/).filter(Boolean), scope });
    this.isEmpty = !this.terms.length && scope === null;
  }

  fits(...texts) {
    const words = folded(texts);
    return this.terms.every((term) => words.includes(term));
  }

  /** `a.b`, `a#1` and `a:add#0` lie in `a`; `ab` and `b.a` do not. */
  holds(name) {
    return this.scope === null || (name.startsWith(this.scope) && /^([.:#]|$)/.test(name.slice(this.scope.length)));
  }

  /** From 0 for a whole name, through modes and parts of names, to 3 for a word in the notes. Null is no match. */
  rank(node) {
    if (!this.holds(node.name)) return null;
    const names = [node.name, ...(node.histograms ?? []).map((histogram) => histogram.name)];
    const modes = [node.mode, node.precision], own = [...names, ...modes, node.op];
    if (!this.terms.length || names.some((name) => folded([name]) === this.terms.join(" "))) return 0;
    if (this.fits(...own)) return this.terms.some((term) => modes.includes(term)) ? 1 : 2;
    return this.fits(...own, node.kernel, ...node.fused, ...node.notes) ? 3 : null;
  }
}
