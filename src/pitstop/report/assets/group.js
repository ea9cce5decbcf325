// A group as a card: its prompt, and then its samples with what was searched for marked.

/** The pattern has one capturing group, so splitting by it puts the matches at odd places. */
const patternOf = (words) => words && new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
const mentions = (group, sample, search) =>
  !search || [group.prompt, sample].some(({ messages }) => messages.some(([, text]) => search.test(text)));

const MOST_MARKS = 200; // in one message
const IMAGE_MARKS = /<image:([0-9a-f]{32})>/g;

/** A long text has a box that scrolls. Once that has a size, it joins the order of tabs and shows its first match. */
const boxes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    boxes.unobserve(target);
    if (target.scrollHeight <= target.clientHeight) continue;
    target.tabIndex = 0;
    target.scrollTop = (target.querySelector("mark")?.offsetTop ?? 0) - target.clientHeight / 2;
  }
});

/** Returns the thumbnails that the page has of the images whose marks are in a text. */
function imagesOf(text) {
  const names = [...text.matchAll(IMAGE_MARKS)].map(([, name]) => name);
  const sources = names.map((name) => runs.map((run) => run.thumbnails[name]).find(Boolean));
  return sources.map((src, index) => src && Object.assign(make("img"), { src, alt: `image ${names[index].slice(0, 6)}` }));
}

function messagesOf({ messages }, search) {
  const box = make("div.messages", messages.map(([role, text]) => {
    const short = text.replace(IMAGE_MARKS, (_, name) => `<image:${name.slice(0, 6)}>`);
    const parts = search ? short.split(search) : [short];
    const marked = parts.slice(0, 2 * MOST_MARKS).map((part, index) => (index % 2 ? make("mark", part) : part));
    const kind = role === "tool" ? ".result" : /^branch \d+$/.test(role) ? ".branch" : "";
    return make(`div.message${kind}`, role !== "" && make("small", role), make("pre", imagesOf(text), marked, parts.slice(2 * MOST_MARKS).join("")));
  }));
  boxes.observe(box);
  return box;
}

function sampleRow(sample, search) {
  const { reward, advantage, rewards, tokens, versions, turns, calls, branches, cut, shortened } = sample;
  const lead = make(advantage > 0 ? "small.good" : "small.bad", `${advantage > 0 ? "▲" : "▼"} ${number(Math.abs(advantage))}`);
  const facts = [
    ...(rewards.length > 1 ? rewards.map(([name, value]) => `${name} ${number(value)}`) : []),
    turns > 1 && counted(turns, "turn"),
    calls && counted(calls, "tool call"),
    branches > 1 && `${whole(branches)} branches`,
    tokens && counted(tokens, "token"),
    cut && "cut off",
    versions.length && `version ${versions.join("–")}`,
    shortened && "shortened here",
  ];
  const score = make("div", make("b", number(reward)), " ", Boolean(advantage) && lead);
  return make("div.sample", score, messagesOf(sample, search), make("small", facts.filter(Boolean).join(" · ")));
}

/** `samples` are those of the group that match. A button shows the others beneath them. */
function groupCard({ group, samples }, search) {
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward != null);
  const others = group.samples.filter((sample) => !samples.includes(sample));
  const facts = [
    group.set,
    `task ${group.task}`,
    counted(group.samples.length, "sample"),
    rewards.length > 1 && `mean reward ${number(mean(rewards))}`,
  ];
  const heading = make("h3", `Step ${group.step} `, make("small", facts.filter(Boolean).join(" · ")));
  heading.tabIndex = -1;
  const titles = make("div.titles", make("small", "Reward", group.samples.some((sample) => sample.advantage) && ", ▲▼ advantage"));
  const rest = make("details", make("summary", `The group's ${counted(others.length, "other sample")}`));
  rest.addEventListener("toggle", () => rest.append(...others.map((sample) => sampleRow(sample, search))), { once: true });
  const rows = samples.map((sample) => sampleRow(sample, search));
  return make("article.card.group", heading, make("div.prompt", messagesOf(group.prompt, search)), titles, rows, others.length > 0 && rest);
}
