// The top of the page: tiles for one run, a table for several.

const PHASES = { generation: "generation", rollout: "waiting", train: "training", refit: "refit", other: "other" };

const change = ({ first, last, count }) => (count > 1 ? `${number(first)} → ${number(last)}` : number(last));
const span = ({ first, last }) => (first === last ? `step ${first}` : `step ${first} → ${last}`);
const rate = (tokens) => `${Math.round(tokens).toLocaleString("en-US")} tokens/s`;
const percent = (share) => `${Math.round(share * 100)}%`;

/** Each has a title, the rows and the metric it comes from, and a function that gives its value and its caption. */
const FIGURES = [
  ["Reward", "metrics", "reward/mean", (figure, all) => [change(figure), span(all.step)]],
  ["Validation reward", "validation", "reward/mean", (figure, all) => [change(figure), span(all.step)]],
  ["KL to the teacher", "metrics", "kl/teacher", (figure, all) => [change(figure), span(all.step)]],
  ["Step time", "metrics", "time/step", ({ mean, count }) => [duration(mean), `mean; ${duration(mean * count)} in all`]],
  ["Generated", "metrics", "tokens/generated_per_s", ({ mean }) => [rate(mean), "mean"]],
  ["Trained", "metrics", "tokens/trained_per_s", ({ mean }) => [rate(mean), "mean"]],
  ["MFU", "metrics", "mfu", ({ mean, max }) => [percent(mean), `mean; best step ${percent(max)}`]],
  ["Refit stall", "metrics", "refit/stall_s", ({ mean, max }) => [duration(mean), `mean; longest ${duration(max)}`]],
  ["Logprob gap", "metrics", "logprob_gap/mean", ({ mean, max }) => [number(mean), `mean; worst step ${number(max)}`]],
];

function figureOf(run, [, rows, metric, describe]) {
  const all = run[rows].figures;
  return all[metric] && describe(all[metric], all);
}

function shares({ metrics: { figures } }) {
  const whole = figures["time/step"]?.mean;
  if (!whole) return [];
  const parts = ["rollout", "train", "refit"].map((phase) => [phase, (figures[`time/${phase}`]?.mean ?? 0) / whole]);
  const other = parts.reduce((left, [, share]) => left - share, 1);
  if (other >= 0.005) parts.push(["other", other]);
  const bars = parts.map(([phase, share]) => {
    const bar = make("div");
    Object.assign(bar.style, { flex: share, background: `var(--${phase})` });
    return bar;
  });
  const keys = parts.map(([phase, share]) => key(phase, `${PHASES[phase]} ${percent(share)}`));
  return [make("div.shares", bars), make("div.legend", keys)];
}

function status({ finished, metrics, settings }) {
  const done = metrics.figures.step?.last ?? 0;
  if (finished) return make("span.status.finished", `finished, ${counted(done, "step")}`);
  return make("span.status", done ? `at step ${done} of ${settings.steps ?? "?"}` : "no steps yet");
}

function described({ settings }) {
  const model = settings.model?.replace(/^\/.*\//, "");
  const [trainer, engine, transport] = ["trainer.backend", "engine.backend", "refit.transport"].map((key) => settings[key]);
  const refit = trainer && engine && transport && `${trainer} → ${engine} over ${transport}`;
  return [model, settings["algorithm.name"], refit, settings.device].filter(Boolean).join("  ·  ");
}

function headline(runs) {
  const figures = FIGURES.filter((figure) => runs.some((run) => figureOf(run, figure)));
  if (runs.length > 1) {
    const titles = ["Run", "", ...figures.map(([title]) => title), "The trainer's time"];
    const rows = runs.map((run) =>
      [runKey(run), status(run), ...figures.map((figure) => figureOf(run, figure)?.[0] ?? "–"), shares(run)]);
    return [make("header", make("h1", counted(runs.length, "run"))), table([titles, ...rows])];
  }
  const [run] = runs;
  const tiles = figures.map((figure) => {
    const [value, caption] = figureOf(run, figure);
    return make("div.card", make("h3", figure[0]), make("strong", value), make("small", caption));
  });
  if (shares(run).length) tiles.push(make("div.card.wide", make("h3", "The trainer's time"), shares(run)));
  return [make("header", make("h1", run.name), status(run), make("span.faint", described(run))), make("div.tiles", tiles)];
}
