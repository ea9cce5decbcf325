// The browser of samples. Those of one prompt stay together, whatever the order and the filters.

const GROUPS_AT_A_TIME = 8;

/** A sample with a lower rank comes first, and so does its group. */
const RANKS = {
  sampled: () => 0,
  highest: (sample) => -sample.reward,
  lowest: (sample) => sample.reward,
  longest: (sample) => -sample.tokens,
};
const isTied = ({ samples }) => samples.every((sample) => sample.reward === samples[0].reward);
const KINDS = {
  all: () => true,
  untied: (group) => !isTied(group),
  tied: isTied,
  cut: (group, sample) => sample.cut,
};

/** `search` has one capturing group, so splitting by it puts the matches at odd places. */
function messagesOf(messages, search) {
  return make("div.messages", messages.map(([role, text]) => {
    const parts = search ? text.split(search) : [text];
    const marked = parts.map((part, index) => (index % 2 ? make("mark", part) : part));
    return make("div.message", role !== "" && make("small", role), make("pre", marked));
  }));
}

function sampleRow(sample, search) {
  const { reward, advantage, rewards, tokens, versions, cut } = sample;
  const lead = make(advantage > 0 ? "small.good" : "small.bad", `${advantage > 0 ? "▲" : "▼"} ${number(Math.abs(advantage))}`);
  const facts = [
    ...(rewards.length > 1 ? rewards.map(([name, value]) => `${name} ${number(value)}`) : []),
    counted(tokens, "token") + (cut ? ", cut off" : ""),
    versions.length && `version ${versions.join("–")}`,
  ];
  const score = make("div", make("b", number(reward)), " ", Boolean(advantage) && lead);
  return make("div.sample", score, messagesOf(sample.messages, search), make("small", facts.filter(Boolean).join(" · ")));
}

function groupCard({ group, samples }, search) {
  const mean = group.samples.reduce((sum, sample) => sum + (sample.reward ?? 0), 0) / group.samples.length;
  const count = (samples.length < group.samples.length ? `${samples.length} of ` : "") + counted(group.samples.length, "sample");
  const caption = make("small", `task ${group.task} · ${count} · mean reward ${number(mean)}`);
  const prompt = make("div.prompt", messagesOf(group.prompt, search));
  const rows = samples.map((sample) => sampleRow(sample, search));
  const titles = make("div.titles", make("small", "Reward, ▲▼ advantage"));
  return make("article.card.group", make("h3", `Step ${group.step} `, caption), prompt, titles, rows);
}

function matching(groups, search) {
  const [step, rank, isWanted] = [byId("step").value, RANKS[byId("order").value], KINDS[byId("kind").value]];
  const [least, most] = [byId("least").valueAsNumber, byId("most").valueAsNumber]; // NaN, if empty, excludes nothing
  const has = (messages) => !search || messages.some(([, text]) => search.test(text));
  return groups
    .filter((group) => step === "all" || group.step === Number(step))
    .map((group) => {
      const inPrompt = has(group.prompt);
      const samples = group.samples.filter((sample) =>
        isWanted(group, sample) && !(sample.reward < least || sample.reward > most) && (inPrompt || has(sample.messages)));
      return { group, samples: samples.sort((a, b) => rank(a) - rank(b)) };
    })
    .filter(({ samples }) => samples.length)
    .sort((a, b) => rank(a.samples[0]) - rank(b.samples[0]));
}

/** Returns a function that goes to the samples nearest to a step of a run. */
function browseSamples(runs) {
  let showMore;
  const groups = () => runs[byId("run").value].samples.groups;

  function show() {
    const words = byId("search").value;
    const search = words && new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const waiting = matching(groups(), search);
    const count = waiting.reduce((sum, { samples }) => sum + samples.length, 0);
    byId("found").textContent = `${counted(count, "sample")} in ${counted(waiting.length, "group")}`;
    byId("groups").replaceChildren(count ? "" : make("p.card.empty", groups().length ? "No sample matches." : "No samples yet."));
    showMore = () => {
      byId("groups").append(...waiting.splice(0, GROUPS_AT_A_TIME).map((found) => groupCard(found, search)));
      byId("further").hidden = !waiting.length;
    };
    showMore();
  }

  function choose(run, wanted) {
    byId("run").value = run;
    const steps = [...new Set(groups().map((group) => group.step))];
    byId("step").replaceChildren(new Option("All", "all"), ...steps.map((step) => new Option(step)));
    const [nearest] = steps.sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted));
    byId("step").value = wanted === "all" ? wanted : (nearest ?? "all");
    show();
  }

  byId("run").append(...runs.map((run) => new Option(run.name, run.index)));
  byId("run").parentElement.hidden = runs.length === 1;
  byId("filters").addEventListener("input", ({ target }) => (target.id === "run" ? choose(target.value, byId("step").value) : show()));
  byId("further").addEventListener("click", () => showMore());
  choose(0, groups().at(-1)?.step ?? "all");
  return (run, step) => {
    choose(run, step);
    byId("samples").scrollIntoView();
  };
}
