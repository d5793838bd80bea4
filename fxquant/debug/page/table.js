// A table that sorts by any column. A column has a title and a `value`; numbers have a `format`, and names `isName`.

const ROWS_AT_A_TIME = 100;
const isBlank = (value) => !known(value) || value === "";

class Table {
  constructor(items, columns, onSelect) {
    Object.assign(this, { items: [...items], listed: [...items], onSelect, rank: () => 0, rows: new Map() });
    this.columns = columns.filter((column) => items.some((item) => !isBlank(column.value(item))));
    this.headers = this.columns.map((column) =>
      make("th", { class: column.format ? "number" : "", title: column.help ?? "" },
        make("button", { onclick: () => this.sortBy(column.title) }, column.title)));
    this.body = make("tbody", { onkeydown: (event) => this.moveFocus(event) });
    const onscroll = ({ target }) => target.scrollTop + 2 * target.clientHeight > target.scrollHeight && this.showMore();
    this.element = make("div", { onscroll }, make("table", {}, make("thead", {}, make("tr", {}, this.headers)), this.body));
  }

  /** Rows are made as the reader scrolls towards them, or at once up to `index`. */
  showMore(index = this.rows.size) {
    for (const item of this.listed.slice(this.rows.size, index + ROWS_AT_A_TIME)) {
      const cells = this.columns.map(({ value, format, isName }) => {
        if (format) return make("td", { class: "number" }, format(value(item), item));
        const text = visible(value(item));
        return isName ? make("td", {}, keepingEnd(text)) : make("td", { title: text }, text);
      });
      const marks = { class: item === this.selected ? "selected" : "" };
      const row = make("tr", this.onSelect ? { ...marks, ...pressable(() => this.onSelect(item)) } : {}, cells);
      this.rows.set(item, this.body.appendChild(row));
    }
  }

  moveFocus(event) {
    const row = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!row) return;
    event.preventDefault();
    row.focus();
  }

  startOver(byRank) {
    this.listed = this.items.filter((item) => known(this.rank(item)));
    if (byRank) this.listed.sort((a, b) => this.rank(a) - this.rank(b));
    this.rows.clear();
    this.body.replaceChildren();
    this.showMore(Math.max(this.listed.indexOf(this.selected), 0));
    this.element.scrollTop = 0;
  }

  /** The first click puts the worst first, and the next turns the order round. Blanks stay last. */
  sortBy(title) {
    const column = this.columns.find((column) => column.title === title);
    if (!column) return;
    this.direction = column === this.sorted ? -this.direction : column.largeFirst ? -1 : 1;
    this.sorted = column;
    const order = column.format ? (a, b) => (a > b) - (a < b) : new Intl.Collator("en", { numeric: true }).compare;
    const byValue = (a, b) => isBlank(a) - isBlank(b) || (isBlank(a) ? 0 : this.direction * order(a, b));
    this.items.sort((a, b) => byValue(column.value(a), column.value(b)));
    const way = this.direction > 0 ? "ascending" : "descending";
    this.headers.forEach((header, index) => header.setAttribute("aria-sort", this.columns[index] === column ? way : "none"));
    this.startOver(false);
  }

  /** Only items that have a rank are listed, the lowest first until a column is chosen. */
  filter(rank) {
    this.rank = rank;
    this.startOver(true);
  }

  mark(selected) {
    this.rows.get(this.selected)?.classList.remove("selected");
    this.selected = selected;
    if (!this.rows.has(selected) && this.listed.includes(selected)) this.showMore(this.listed.indexOf(selected));
    const row = this.rows.get(selected), pane = this.element;
    if (!row) return;
    row.classList.add("selected");
    const place = row.offsetTop - pane.scrollTop;
    if (place < 20 || place > pane.clientHeight - row.offsetHeight) pane.scrollTop = row.offsetTop - pane.clientHeight / 2;
  }
}
