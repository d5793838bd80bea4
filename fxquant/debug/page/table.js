// A table that sorts by any column. A column has a title and a `value`; numbers have a `format` too.

const ROWS_AT_A_TIME = 100;
const isBlank = (value) => !known(value) || value === "";

class Table {
  constructor(items, columns, onSelect) {
    Object.assign(this, { items: [...items], onSelect, keeps: () => true, rows: new Map() });
    this.columns = columns.filter((column) => items.some((item) => !isBlank(column.value(item))));
    this.headers = this.columns.map((column) =>
      make("th", { class: column.format ? "number" : "", title: column.help ?? "" },
        make("button", { onclick: () => this.sortBy(column.title) }, column.title)));
    this.body = make("tbody");
    const onscroll = ({ target }) => target.scrollTop + 2 * target.clientHeight > target.scrollHeight && this.showMore();
    this.element = make("div", { onscroll }, make("table", {}, make("thead", {}, make("tr", {}, this.headers)), this.body));
  }

  /** Rows are made as the reader scrolls towards them. */
  showMore() {
    for (const item of this.items.filter(this.keeps).slice(this.rows.size, this.rows.size + ROWS_AT_A_TIME)) {
      const cells = this.columns.map(({ value, format }) => {
        const text = format ? format(value(item)) : visible(value(item));
        return make("td", format ? { class: "number" } : { title: text }, text);
      });
      const row = make("tr", { class: item === this.selected ? "selected" : "", onclick: () => this.onSelect(item) }, cells);
      this.rows.set(item, this.body.appendChild(row));
    }
  }

  startOver() {
    this.rows.clear();
    this.body.replaceChildren();
    this.showMore();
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
    this.startOver();
  }

  filter(keeps) {
    this.keeps = keeps;
    this.startOver();
  }

  mark(selected) {
    this.rows.get(this.selected)?.classList.remove("selected");
    this.selected = selected;
    const row = this.rows.get(selected), pane = this.element;
    if (!row) return;
    row.classList.add("selected");
    const place = row.offsetTop - pane.scrollTop;
    if (place < 20 || place > pane.clientHeight - 20) pane.scrollTop = row.offsetTop - pane.clientHeight / 2;
  }
}
