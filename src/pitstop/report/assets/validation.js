// The evaluations of a run: a chart for each validation set, and their figures in a table.

const SETS_AT_FIRST = 12;
const LOOKS = ["solid", "dash", "dot", "dashdot"];

const keyOf = (set, metric) => (set === null ? metric : `sets/${set}/${metric}`);
const nameOf = (metric) => (metric === "reward/mean" ? "reward" : metric);

/** Returns the metrics that are shown at first: each avg@k with its pass@k, the reward or the loss, and what chose the best. */
function scoresOf(runs, metrics) {
  const ks = metrics.flatMap((metric) => metric.match(/^avg@(\d+)$/)?.[1] ?? []);
  const chosen = metrics.filter((metric) => runs.some((run) => [null, ...run.sets].some((set) => run.best?.metric === keyOf(set, metric))));
  const total = metrics.includes("reward/mean") ? "reward/mean" : "loss";
  const scores = [...ks.flatMap((k) => [`avg@${k}`, `pass@${k}`]), total, ...chosen].filter((metric) => metrics.includes(metric));
  const same = (one, other) => runs.every((run) =>
    run.validation.points.every((point) => [null, ...run.sets].every((set) => point[keyOf(set, one)] === point[keyOf(set, other)])));
  return scores.filter((metric, index) => !scores.slice(0, index).some((earlier) => same(metric, earlier))).slice(0, LOOKS.length);
}

function setChart(runs, set, title, metrics, named, onSamples) {
  const look = (metric) => LOOKS[metrics.indexOf(metric) % LOOKS.length];
  const curves = runs.flatMap((run) => metrics.map((metric) => {
    const name = named ? `${run.name}, ${nameOf(metric)}` : nameOf(metric);
    return { ...curve(run, "validation", keyOf(set, metric), name), set, metric, look: look(metric) };
  })).filter(({ x }) => x.length);
  if (!curves.length) return [];
  const tasks = distinct(runs.flatMap((run) => run.validation.figures[keyOf(set, "tasks")]?.last ?? []));
  const card = chart(title, tasks.length === 1 && counted(tasks[0], "task"), curves, onSamples, { marked: runs });
  const keys = distinct(curves.map(({ metric }) => metric)).map((metric) => make("span.key", make(`i.${look(metric)}`), nameOf(metric)));
  card.firstChild.after(make("div.legend", keys));
  card.dataset.set = title;
  return card;
}

/** Returns a table of the first, the best and the last evaluation, and one of them all if there are more. */
function evaluationsOf(run, sets, metrics, named, onSamples) {
  const { best, validation: { points, figures } } = run;
  const columns = [...sets].flatMap(([set, title]) => metrics.map((metric) => [keyOf(set, metric), title, metric])).filter(([key]) => key in figures);
  if (!columns.length) return false; // as for an SFT run's reward
  const isBest = (point) => point.step === best?.step;
  function tableOf(some) {
    const titles = columns.map(([, title, metric]) => make("span", sets.size > 1 && make("b", title), nameOf(metric)));
    const card = table([["Step", ...titles], ...some.map((point) => {
      const toSamples = button(String(point.step), () => onSamples({ run, rows: "validation" }, point.step));
      toSamples.ariaLabel = `Samples of step ${point.step}`;
      const step = make("span", run.validation_samples.steps ? toSamples : String(point.step), isBest(point) && " ★ best");
      return [step, ...columns.map(([key]) => make(isBest(point) && key === best.metric ? "mark" : "span", number(point[key])))];
    })]);
    some.forEach((point, index) => card.querySelector("table").rows[1 + index].classList.toggle("best", isBest(point)));
    return card;
  }
  const few = points.length <= 5 ? points : points.filter((point, index) => !index || index === points.length - 1 || isBest(point));
  const all = few.length < points.length && make("details", make("summary", `All ${counted(points.length, "evaluation")}`), tableOf(points));
  const kept = best && make("p.faint", `★ The folder best/ holds the model of step ${best.step}, whose ${best.metric} is ${number(best.value)}.`);
  return make("div.evaluations", named && make("h3", runKey(run)), tableOf(few), kept, all);
}

function showValidation(runs, named, onSamples) {
  const metrics = distinct(runs.flatMap((run) => Object.keys(run.validation.figures))).filter((key) => !/^(step$|sets\/|time\/)/.test(key));
  const scores = scoresOf(runs, metrics);
  const measured = metrics.filter((metric) => /^(rewards|completion)\/|^pass@/.test(metric)); // one set leaves room for these
  const views = [...(scores.length > 1 ? [scores] : []), ...distinct([...scores, ...metrics]).map((metric) => [metric])];
  const names = distinct(runs.flatMap((run) => run.sets));
  const pooled = names.length !== 1 || runs.some((run) => !run.sets.length);
  const sets = new Map([...(pooled ? [[null, "All tasks"]] : []), ...names.map((name) => [name, name])]);
  const drawn = runs.some((run) => run.validation.points.length > 2); // before and after read better as a table

  function show() {
    const view = views[byId("measure").selectedIndex] ?? [];
    const cards = drawn ? [...sets].flatMap(([set, title]) => setChart(runs, set, title, view, named, onSamples)) : [];
    const rest = cards.splice(SETS_AT_FIRST);
    byId("sets").replaceChildren(make("div",
      cards.length > 0 && chartGrid(runs, cards),
      rest.length > 0 && make("details", make("summary", counted(rest.length, "more set")), chartGrid(runs, rest)),
      runs.map((run) => evaluationsOf(run, sets, sets.size > 1 ? view : distinct([...scores, ...measured]), named, onSamples))));
  }
  byId("measure").append(...views.map((view) => new Option(view.map(nameOf).join(", "))));
  byId("measure").parentElement.hidden = !drawn && sets.size === 1;
  byId("measure").addEventListener("input", show);
  show();
}
