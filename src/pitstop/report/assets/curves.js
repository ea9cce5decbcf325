// A chart for each metric of training, with a line for each run and a diamond for each validation result.

const LEADING = new Map([
  ["reward/mean", ["Reward", "mean"]],
  ["loss", ["Loss", "nats per token"]],
  ["completion/tokens", ["Completion length", "tokens"]],
  ["entropy", ["Entropy", "nats per token"]],
  ["clip/fraction", ["Clipped tokens", "share"]],
  ["logprob_gap/mean", ["Logprob gap", "trainer to engine, mean"]],
  ["kl/reference", ["KL to the reference", "nats per token"]],
  ["kl/teacher", ["KL to the teacher", "nats per token"]],
  ["grad_norm", ["Gradient norm", "before clipping"]],
  ["lr", ["Learning rate", ""]],
]);
const UNSMOOTHED = /\/max$|^(lr|epoch|replicas)$|loss_scale$|^updates\/|left_out$|failed$/;
const COUNTS = ["samples", "tokens"]; // which mean something else in a row of validation

function titleOf(metric) {
  return LEADING.get(metric) ?? (metric.startsWith("rewards/") ? [metric.slice("rewards/".length), "reward"] : [metric, ""]);
}

function trainingChart(runs, metric, onSamples) {
  const named = runs.length > 1;
  const curves = runs.flatMap((run) => [
    { ...curve(run, "metrics", metric, named ? run.name : "training"), look: UNSMOOTHED.test(metric) ? "solid" : "trend" },
    { ...curve(run, "validation", metric, named ? `${run.name}, validation` : "validation"), look: "diamonds" },
  ]).filter(({ x, rows }) => x.length && !(rows === "validation" && COUNTS.includes(metric)));
  const [title, unit] = titleOf(metric);
  const caption = [unit, curves.some(({ rows }) => rows === "validation") && "◇ validation"].filter(Boolean).join("; ");
  const card = chart(title, caption, curves, onSamples, { fromZero: /^(logprob_gap\/|clip\/|lr$)/.test(metric) });
  card.dataset.metric = metric;
  return card;
}

/** Returns the leading charts and the others. */
function trainingCharts(runs, onSamples) {
  const metrics = distinct(runs.flatMap((run) => Object.keys(run.metrics.figures))).filter((metric) => metric !== "step");
  const always = (holds) => runs.every((run) => [...run.metrics.points, ...run.validation.points].every(holds));
  const says = (metric) => {
    if (metric.startsWith("rewards/")) return !always((point) => point[metric] === point["reward/mean"]); // an only reward
    if (metric === "clip/fraction") return !always((point) => !point[metric]); // one update a step clips nothing
    return !["grad_norm", "lr"].includes(metric) || metrics.includes("loss"); // SFT has little else to show
  };
  const [total, ...rest] = LEADING.keys();
  const rewards = metrics.filter((metric) => metric.startsWith("rewards/"));
  const leading = [total, ...rewards, ...rest].filter((metric) => metrics.includes(metric) && says(metric));
  const others = metrics.filter((metric) => !leading.includes(metric)).sort();
  return [leading, others].map((some) => some.map((metric) => trainingChart(runs, metric, onSamples)));
}
