// The top of the page: tiles for one run, a table for several.

const PHASES = {
  generation: "generation",
  rollout: "waiting",
  train: "training",
  checkpoint: "checkpoint",
  refit: "refit",
  validation: "validation",
  other: "other",
};

const rate = (tokens) => `${whole(Math.round(tokens))} tokens/s`;
const percent = (share) => `${Math.round(share * 100)}%`;
const total = (figure) => (figure ? figure.mean * figure.count : 0);
const isSupervised = (run) => run.settings["algorithm.name"] === "sft";

/** Each step has other tasks, so this compares the means of a run's first and last tenth, of 3 steps or more. */
const overTraining = (metric) => (run) => {
  const { x, y } = curve(run, "metrics", metric);
  const span = (from, to) => `${x[from] - run.metrics.rows_per_point + 1}–${x[to]}`;
  if (x.length < 2) return x.length && [number(y[0]), `step ${x[0]}`];
  if (x.length < 4) return [number(mean(y)), `mean of steps ${span(0, x.length - 1)}`];
  const size = Math.max(Math.floor(x.length / 10), x.length < 6 ? 2 : 3);
  const spans = `${span(0, size - 1)} → ${span(x.length - size, x.length - 1)}`;
  return [`${number(mean(y.slice(0, size)))} → ${number(mean(y.slice(-size)))}`, `mean of steps ${spans}`];
};

const overValidation = (metric) => (run) => {
  const { x, y } = curve(run, "validation", metric);
  if (x.length < 2) return x.length && [number(y[0]), `step ${x[0]}`];
  return [`${number(y[0])} → ${number(y.at(-1))}`, `step ${x[0]} → ${x.at(-1)}`];
};

const summed = (metric, describe) => ({ metrics: { figures } }) => figures[metric] && describe(figures[metric]);

/** Each has a title, and a function that gives a run's value and its caption if the run has one. */
const FIGURES = [
  ["Reward", overTraining("reward/mean")],
  ["Loss", overTraining("loss")],
  ["Validation reward", overValidation("reward/mean")],
  ["Validation loss", overValidation("loss")],
  ["Best model", ({ best }) => best && [`step ${best.step}`, `${best.metric.replace(/^sets\//, "")} ${number(best.value)}`]],
  ["KL to the teacher", overTraining("kl/teacher")],
  ["Step time", summed("time/step", (time) => [duration(time.mean), `mean; ${duration(total(time))} in all`])],
  ["Generated", summed("tokens/generated_per_s", ({ mean }) => [rate(mean), "mean"])],
  ["Trained", summed("tokens/trained_per_s", ({ mean }) => [rate(mean), "mean"])],
  ["MFU", summed("mfu", ({ mean, max }) => [percent(mean), `mean; best step ${percent(max)}`])],
  ["Refit stall", summed("refit/stall_s", ({ mean, max }) => [duration(mean), `mean; longest ${duration(max)}`])],
  ["Logprob gap", summed("logprob_gap/mean", ({ mean, max }) => [number(mean), `mean; worst step ${number(max)}`])],
];

function shares({ metrics: { figures }, validation }) {
  if (!total(figures["time/step"])) return [];
  const ofSteps = ["rollout", "train", "checkpoint", "refit"].map((phase) => [phase, total(figures[`time/${phase}`])]);
  const other = total(figures["time/step"]) - sum(ofSteps.map(([, seconds]) => seconds));
  const evaluating = total(validation.figures["time/eval"]);
  const parts = [...ofSteps, ["validation", evaluating], ["other", other]]
    .map(([phase, seconds]) => [phase, seconds / (total(figures["time/step"]) + evaluating)])
    .filter(([phase, share]) => share > (phase === "other" ? 0.005 : 0));
  const bars = parts.map(([phase, share]) => {
    const bar = make("div");
    Object.assign(bar.style, { flex: share, background: `var(--${phase})` });
    return bar;
  });
  const keys = parts.map(([phase, share]) => key(phase, `${PHASES[phase]} ${share < 0.005 ? "<1%" : percent(share)}`));
  return [make("div.shares", bars), make("div.legend", keys)];
}

function status({ finished, metrics, settings }) {
  const done = metrics.figures.step?.last ?? 0;
  if (finished) return make("span.status.finished", `finished, ${counted(done, "step")}`);
  return make("span.status", done ? `at step ${done} of ${settings.steps ?? "?"}` : "no steps yet");
}

function described(run) {
  const { settings } = run;
  const model = settings.model?.replace(/^\/.*\//, "");
  const [trainer, engine, transport] = ["trainer.backend", "engine.backend", "refit.transport"].map((key) => settings[key]);
  const refit = isSupervised(run) ? trainer : trainer && engine && transport && `${trainer} → ${engine} over ${transport}`;
  return [model, settings["algorithm.name"], refit, settings.device].filter(Boolean).join("  ·  ");
}

function headline(runs) {
  const figures = FIGURES.filter(([, of]) => runs.some(of));
  if (runs.length > 1) {
    const cell = (figure) => (figure ? [figure[0], " ", make("small", figure[1])] : "–");
    const rows = [
      ["Run", ...runs.map(runKey)],
      ["Progress", ...runs.map(status)],
      ...figures.map(([title, of]) => [title, ...runs.map((run) => cell(of(run)))]),
      ["The trainer's time", ...runs.map(shares)],
    ];
    return [make("header", make("h1", counted(runs.length, "run"))), table(rows)];
  }
  const [run] = runs;
  const tiles = figures.map(([title, of]) => {
    const [value, caption] = of(run);
    return make("div.card", make("h3", title), make("strong", value), make("small", caption));
  });
  if (shares(run).length) tiles.push(make("div.card.wide", make("h3", "The trainer's time"), shares(run)));
  return [make("header", make("h1", run.name), status(run), make("span.faint", described(run))), make("div.tiles", tiles)];
}
