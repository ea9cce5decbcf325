// A chart for each metric, with a line for each run and a diamond for each validation result.

const LEADING = new Map([
  ["reward/mean", ["Reward", "mean"]],
  ["completion/tokens", ["Completion length", "tokens"]],
  ["entropy", ["Entropy", "nats per token"]],
  ["logprob_gap/mean", ["Logprob gap", "trainer to engine, mean"]],
  ["kl/reference", ["KL to the reference", "nats per token"]],
  ["kl/teacher", ["KL to the teacher", "nats per token"]],
]);

const CROWDED = 100; // points; a longer line is drawn faintly, beneath its trend

function trend(values) {
  const reach = Math.round(values.length / 50);
  return values.map((_, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

function tracesOf(run, metric, named) {
  const hue = colour(runColour(run));
  const traceOf = (curves, name) => {
    const points = curves.points.filter((point) => metric in point);
    const [x, y] = ["step", metric].map((key) => points.map((point) => point[key]));
    return { x, y, name: plain(name), meta: run.index, text: y.map(number), hoverinfo: "x+text+name" };
  };
  const steps = traceOf(run.metrics, named ? run.name : "training");
  const validation = traceOf(run.validation, named ? `${run.name}, validation` : "validation");
  const line = { color: hue, width: 2 };
  const thin = { ...steps, mode: "lines", line: { ...line, width: 1 } };
  const lines =
    steps.x.length <= CROWDED ? [{ ...steps, mode: steps.x.length > 40 ? "lines" : "lines+markers", line, marker: { size: 4 } }]
    : metric.endsWith("/max") ? [thin]
    : [{ ...thin, opacity: 0.3 }, { x: steps.x, y: trend(steps.y), mode: "lines", line, hoverinfo: "skip" }];
  const diamonds = { ...validation, mode: "markers", marker: { symbol: "diamond", size: 9, color: colour("card"), line } };
  return [...lines, diamonds].filter((trace) => trace.x.length);
}

function chart(runs, metric, across, onStep) {
  const reward = metric.startsWith("rewards/") && [metric.slice("rewards/".length), "reward"];
  const [title, unit] = LEADING.get(metric) || reward || [metric, ""];
  const validation = runs.some((run) => metric in run.validation.figures);
  const steps = Math.max(...runs.map((run) => run.metrics.figures.step?.last ?? 0));
  const figure = () => ({
    traces: runs.flatMap((run) => tracesOf(run, metric, runs.length > 1)),
    xaxis: { showgrid: false, tickformat: ",d", dtick: steps < 6 ? 1 : undefined, spikethickness: 1 },
    yaxis: { rangemode: metric.startsWith("logprob_gap/") ? "tozero" : "normal" },
    hovermode: "x unified",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to scroll the page
  });
  const heading = make("h3", title, " ", make("small", unit, validation && "; ◇ validation"));
  const card = make("div.card", heading, plot(figure, (point) => onStep(point.data.meta, point.x)));
  card.dataset.metric = metric;
  card.style.setProperty("--across", across);
  return card;
}

/** How many charts to put in a row: up to four, and about as many in each. */
const evenly = (count) => Math.ceil(count / Math.ceil(count / 4));

/** Returns the leading charts and the others. A run's only reward is usually its total, and then is among the others. */
function charts(runs, onStep) {
  const metrics = new Set(runs.flatMap((run) => Object.keys({ ...run.metrics.figures, ...run.validation.figures })));
  const isTotal = (metric) => runs.every((run) =>
    [...run.metrics.points, ...run.validation.points].every((point) => point[metric] === point["reward/mean"]));
  const rewards = [...metrics].filter((metric) => metric.startsWith("rewards/") && !isTotal(metric));
  const [total, ...rest] = LEADING.keys();
  const leading = [total, ...rewards, ...rest].filter((metric) => metrics.has(metric));
  const others = [...metrics].filter((metric) => ![...leading, "step", "tasks", "left_out"].includes(metric)).sort();
  return [leading, others].map((some) => [
    ...(runs.length > 1 && some.length ? [make("div.legend", runs.map(runKey))] : []),
    ...some.map((metric) => chart(runs, metric, evenly(some.length), onStep)),
  ]);
}
