// A card with curves over steps. A click or an arrow key picks a step, and only its button or Enter goes to the samples.

const CROWDED = 100; // points; a longer line is drawn faintly, beneath its trend
const POWERS = Array.from({ length: 20 }, (_, index) => Number(`1e${index - 16}`));

/** Returns one metric of a run as a line. `rows` is "metrics" or "validation". */
function curve(run, rows, metric, name) {
  const points = run[rows].points.filter((point) => metric in point);
  return { run, rows, name, x: points.map((point) => point.step), y: points.map((point) => point[metric]) };
}

function trend(values) {
  const reach = Math.round(values.length / 50);
  return values.map((_, index) => mean(values.slice(Math.max(0, index - reach), index + reach + 1)));
}

/** A curve's `look` is "trend" where noise may be smoothed, "diamonds", or else a dash of plotly's. */
function tracesOf({ run, name, x, y, look = "solid" }) {
  const line = { color: colour(runColour(run)), width: 2, dash: ["trend", "diamonds"].includes(look) ? "solid" : look };
  const trace = { x, y, name: plain(name), text: y.map(number), hoverinfo: "x+text+name", line };
  const thin = { ...trace, mode: "lines", line: { ...line, width: 1 } };
  const diamond = { symbol: "diamond", size: x.length > 20 ? 6 : 9, color: colour("card"), line };
  if (look === "diamonds") return [{ ...trace, mode: "markers", marker: diamond }];
  if (x.length <= CROWDED) return [{ ...trace, mode: x.length > 40 ? "lines" : "lines+markers", marker: { size: 5 } }];
  if (look !== "trend") return [thin];
  return [{ ...thin, opacity: 0.3 }, { x, y: trend(y), mode: "lines", line, hoverinfo: "skip" }];
}

/** Returns an axis on which no line looks like 0 unless it is. plotly's own for a flat line is from 1 below to 1 above. */
function heightOf(curves, fromZero) {
  const values = curves.flatMap(({ y }) => y);
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const dwarfed = curves.some(({ y }) => y.some((value) => value > 0) && y.every((value) => value < high / 30));
  if (fromZero && dwarfed) return { type: "log", tickvals: POWERS, ticktext: POWERS.map(number) }; // as by another run's rate
  if (high - low > 1e-6 * Math.abs(high)) return { rangemode: fromZero ? "tozero" : "normal" };
  return { range: high > 0 ? [0, 2 * high] : high < 0 ? [2 * high, 0] : [-0.1, 1], tickvals: [0, high], ticktext: [0, high].map(number) };
}

/** Returns a star and a dotted line at the step of each run's best model. */
function bestMarks(runs) {
  const marked = runs.filter((run) => run.best).map((run) => [run.best.step, colour(runColour(run))]);
  return {
    margin: { l: 8, r: 8, t: marked.length ? 20 : 10, b: 24 },
    shapes: marked.map(([x, color]) => upright(x, color)),
    annotations: marked.map(([x, color]) => above(x, marked.length > 1 ? "★" : "★ best", color)),
  };
}

/** `onSamples` goes to the samples of a curve at a step. `marked` are the runs whose best step is to be marked. */
function chart(title, caption, curves, onSamples, { fromZero = false, marked = [] } = {}) {
  const steps = distinct(curves.flatMap(({ x }) => x)).sort((a, b) => a - b);
  let picked;

  const figure = () => ({
    traces: curves.flatMap(tracesOf),
    xaxis: { showgrid: false, tickformat: ",d", dtick: steps.at(-1) < 6 ? 1 : undefined, spikethickness: 1 },
    yaxis: heightOf(curves, fromZero),
    hovermode: "x unified",
    dragmode: dragging("zoom"),
    ...bestMarks(marked),
  });
  const drawing = plot(figure, {
    click: ({ points: [{ x, data }] }) => pick(x, curves.find((each) => each.x === data.x)),
    doubleclick: () => (toSamples.hidden = true),
    relayout: () => (unzoom.hidden = drawing.layout.xaxis.autorange),
  });
  const toSamples = button("", () => onSamples(picked.curve, picked.step));
  const unzoom = button("Undo zoom", () => {
    Plotly.relayout(drawing, { "xaxis.autorange": true });
    drawing.focus();
  });
  toSamples.hidden = unzoom.hidden = true;
  const spoken = make("span.spoken");
  spoken.role = "status";

  function pick(step, preferred) {
    const there = curves.filter(({ x }) => x.includes(step));
    const curve = [preferred, ...there].find((each) => each && samplesOf(each.run, each.rows).steps);
    picked = { step, curve };
    toSamples.hidden = !curve;
    toSamples.textContent = `Samples of step ${step}`;
    spoken.textContent = `Step ${step}: ${there.map(({ name, x, y }) => `${name} ${number(y[x.indexOf(step)])}`).join(", ")}`;
  }

  Object.assign(drawing, { tabIndex: 0, role: "application", ariaLabel: `${title}. The arrow keys read its values.` });
  drawing.addEventListener("blur", () => drawing.data && Plotly.Fx.unhover(drawing));
  drawing.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && picked?.curve) return toSamples.click();
    const stride = Math.ceil(steps.length / 10);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageDown: -stride, PageUp: stride, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const from = picked ? steps.indexOf(picked.step) : move > 0 ? -1 : steps.length;
    pick(steps[Math.max(0, Math.min(steps.length - 1, from + move))]);
    const [left, right] = drawing.layout.xaxis.range;
    if (picked.step < left || picked.step > right) unzoom.click();
    Plotly.Fx.hover(drawing, { xval: picked.step }, "xy");
  });
  const heading = make("h3", title, " ", make("small", caption));
  return make("div.card", heading, drawing, make("div.tools", toSamples, unzoom), spoken);
}

/** Lays out cards with up to four in a row, and about as many in each. */
function chartGrid(runs, cards) {
  const grid = make("div.charts", runs.length > 1 && make("div.legend", runs.map(runKey)), cards);
  grid.style.setProperty("--across", Math.ceil(cards.length / Math.ceil(cards.length / 4)));
  return grid;
}
