// The browser of samples. Those of one prompt stay together, whatever the order and the filters.

const SAMPLES_AT_A_TIME = 32;

/** A sample with a lower rank comes first, and so does its group. One without a reward comes last. */
const RANKS = {
  newest: (sample, group) => -group.step,
  oldest: (sample, group) => group.step,
  highest: (sample) => -(sample.reward ?? -Number.MAX_VALUE),
  lowest: (sample) => sample.reward ?? Number.MAX_VALUE,
  longest: (sample) => -sample.length,
};
const isTied = ({ samples }) => samples.every((sample) => sample.reward === samples[0].reward);
const KINDS = {
  all: () => true,
  untied: (group) => !isTied(group),
  tied: isTied,
  cut: (group, sample) => sample.cut,
};

function matching(groups, search) {
  const [rank, isWanted] = [RANKS[byId("order").value], KINDS[byId("kind").value]];
  const [least, most] = [byId("least").valueAsNumber, byId("most").valueAsNumber]; // NaN if empty
  const inRange = ({ reward }) => (Number.isNaN(least) || reward >= least) && (Number.isNaN(most) || reward <= most);
  return groups
    .map((group) => {
      const samples = group.samples.filter((sample) => isWanted(group, sample) && inRange(sample) && mentions(group, sample, search));
      return { group, samples: samples.sort((a, b) => rank(a, group) - rank(b, group)) };
    })
    .filter(({ samples }) => samples.length)
    .sort((a, b) => rank(a.samples[0], a.group) - rank(b.samples[0], b.group));
}

/** Returns the kinds of samples that a run has: training's, all of validation's, and those of each set. */
function sourcesOf(run) {
  const sets = run.validation_samples.steps ? [null, ...run.sets] : [];
  const sources = [
    { label: "Training", rows: "metrics", set: null },
    ...sets.map((set) => ({ label: set === null ? "Validation" : `Validation: ${set}`, rows: "validation", set })),
  ];
  return sources.map((source) => ({ ...source, run, file: samplesOf(run, source.rows) }));
}

/** Returns a function that goes to the samples of a curve at a step. `asked` is what the command line asked for. */
function browseSamples(runs, asked) {
  let source, waiting, search;
  const sources = runs.map(sourcesOf);
  const ofSource = () => source.file.groups.filter((group) => isIn(group.set, source.set));
  const count = (found) => sum(found.map(({ samples }) => samples.length));

  function showMore() {
    const cards = [];
    for (let shown = 0; waiting.length && shown < SAMPLES_AT_A_TIME; shown += 1 + waiting.shift().samples.length) {
      cards.push(groupCard(waiting[0], search));
    }
    byId("groups").append(...cards);
    byId("further").hidden = !waiting.length;
    return cards;
  }

  function show(notice = []) {
    const [step, words] = [byId("step").value, byId("search").value];
    const groups = ofSource().filter((group) => step === "all" || group.step === Number(step));
    search = patternOf(words);
    waiting = matching(groups, search);
    const elsewhere = step !== "all" && words ? count(matching(ofSource(), search)) - count(waiting) : 0;
    const found = make("b", `${counted(count(waiting), "sample")} in ${counted(waiting.length, "group")}. `);
    const said = source.file.steps ? [...notice, found, ...coverage({ ...source, step, words, groups, asked })] : [];
    byId("found").replaceChildren(...said);
    byId("elsewhere").hidden = !elsewhere;
    byId("elsewhere").textContent = `Search all steps: ${whole(elsewhere)} more`;
    const none = source.file.steps ? "No sample in this page matches." : "No samples yet.";
    byId("groups").replaceChildren(waiting.length ? "" : make("p.card.empty", none));
    showMore();
  }

  /** Shows the run's source that is most like the one given, at the step nearest to the one wanted. */
  function choose(run, { rows, set }, wanted) {
    const ofRows = sources[run].filter((each) => each.rows === rows);
    source = ofRows.find((each) => each.set === set) ?? ofRows[0] ?? sources[run][0];
    byId("run").value = run;
    byId("source").replaceChildren(...sources[run].map((each, index) => new Option(each.label, index, false, each === source)));
    byId("source").parentElement.hidden = sources[run].length === 1;
    const steps = distinct(ofSource().map((group) => group.step));
    byId("step").replaceChildren(new Option("All", "all"), ...steps.map((step) => new Option(step)));
    const [nearest] = steps.sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted));
    byId("step").value = wanted === "all" ? wanted : (nearest ?? "all");
  }

  byId("run").append(...runs.map((run) => new Option(run.name, run.index)));
  byId("run").parentElement.hidden = runs.length === 1;
  byId("filters").addEventListener("input", ({ target }) => {
    if (target.id === "run") choose(target.value, source, byId("step").value);
    if (target.id === "source") choose(source.run.index, sources[source.run.index][target.value], byId("step").value);
    show();
  });
  byId("further").addEventListener("click", () => showMore()[0].querySelector("h3").focus());
  byId("elsewhere").addEventListener("click", () => {
    byId("step").value = "all";
    show();
    byId("search").focus();
  });
  byId("search").value = asked.search;
  const first = sources.flat().find(({ file }) => file.groups.length) ?? sources[0][0];
  choose(first.run.index, first, "all");
  show();

  return ({ run, rows, set = null }, step) => {
    byId("filters").reset(); // or the step would seem to have no samples
    byId("search").value = asked.search;
    choose(run.index, { rows, set }, step);
    const missing = byId("step").value !== String(step);
    show(missing ? [make("span.notice", `This page has no samples of step ${step}. For those: `, command(run, step, ""))] : []);
    byId("step").focus({ preventScroll: true });
    byId("samples").scrollIntoView();
  };
}
