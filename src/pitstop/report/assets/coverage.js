// Says which of a file's samples the page has, and gives the command that writes a page with the others.

const samplesOf = (run, rows) => (rows === "validation" ? run.validation_samples : run.samples);
const isIn = (name, set) => set === null || name === set || name.startsWith(`${set}/`); // a set has its data sources
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function command(run, step, words) {
  const search = words && `--search${words.startsWith("-") ? "=" : " "}${quoted(words)}`;
  return make("code", ["pitstop report", quoted(run.folder), step !== "all" && `--step ${step}`, search].filter(Boolean).join(" "));
}

/** Returns what the command line asked for, as the end of a sentence about samples. */
function askedFor({ steps, search }) {
  const ranges = steps.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  const several = steps.length > 1 || steps.some(([first, last]) => first < last);
  return [steps.length && `of step${several ? "s" : ""} ${ranges.join(", ")}`, search && `that have “${search}”`].filter(Boolean).join(" ");
}

/** `groups` are those in the page of the chosen set and step, before any other filter. */
function coverage({ run, file, set, step, words, groups, asked }) {
  const totals = step === "all" ? file.totals : file.step_totals[step];
  const logged = sum(Object.entries(totals).map(([name, count]) => (isIn(name, set) ? count : 0)));
  const held = sum(groups.map((group) => group.samples.length));
  const short = sum(groups.map((group) => group.samples.filter((sample) => sample.shortened || group.prompt.shortened).length));
  const owner = step === "all" ? "the run" : `step ${step}`;
  const kind = `${set ?? (file === run.samples ? "training" : "validation")} sample`;
  if (held === logged && !short) return [`This page has all of ${owner}'s ${counted(logged, kind)}.`];

  const sentences = [`This page has ${held === logged ? "all" : whole(held)} of ${owner}'s ${counted(logged, kind)}`];
  if (held < logged && file.has_extremes) {
    sentences.push(step === "all" ? ", with the worst and the best group of every step" : ", with its worst and its best group");
  } else if (held < logged && step === "all") {
    sentences.push(`, from ${whole(distinct(groups.map((group) => group.step)).length)} of its ${counted(file.steps, "step")}`);
  }
  sentences.push(short ? `, ${short === held ? "all" : whole(short)} of them shortened. ` : ". ");
  if (askedFor(asked)) {
    const search = patternOf(asked.search);
    const found = sum(file.groups.map((group) => group.samples.filter((sample) => mentions(group, sample, search)).length));
    const has = file.asked ? `has ${found < file.asked ? `${whole(found)} of the` : "all"} ${whole(file.asked)}` : "there are none";
    sentences.push(`It was written for those ${askedFor(asked)}, and ${has}. `);
  }

  const oneStep = asked.steps.length === 1 && asked.steps[0][0] === asked.steps[0][1];
  if (words && words.toLowerCase() !== asked.search.toLowerCase()) return [...sentences, "To search them all: ", command(run, step, words)];
  if (words || !groups.length || (oneStep && !asked.search)) return sentences;
  return [...sentences, "For a whole step: ", command(run, step === "all" ? groups.at(-1).step : step, "")];
}
