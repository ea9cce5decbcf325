// Elements and numbers. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);

/** make("p.faint", "text", child) leaves out children that are false, null or undefined. */
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child !== false && child != null));
  return element;
}

function key(colour, label) {
  const swatch = make("i");
  swatch.style.background = `var(--${colour})`;
  return make("span.key", swatch, label);
}

function button(label, onClick) {
  const element = make("button", label);
  element.addEventListener("click", onClick);
  return element;
}

const whole = (count) => count.toLocaleString("en");
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => sum(values) / values.length;
const distinct = (values) => [...new Set(values)];
const runColour = (run) => `run-${run.index % 8}`;
const runKey = (run) => key(runColour(run), run.name);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function table(rows) {
  const cell = (row) => (content, column) => make(row && column ? "td" : "th", content);
  return make("div.card.scrolls", make("table", rows.map((cells, row) => make("tr", cells.map(cell(row))))));
}

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(2).replace(/\.?0*e/, "e");
  return value.toLocaleString("en", size < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1e3)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}
