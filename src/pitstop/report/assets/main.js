// Fills the page.

const data = JSON.parse(byId("data").textContent);
const runs = data.runs.map((run, index) => ({ ...run, index }));
const several = runs.length > 1;

document.title = `${runs.map((run) => run.name).join(", ")} · Pitstop`;
byId("written").append(`as of ${new Date(data.written * 1e3).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`);
byId("headline").append(...headline(runs));

const notes = runs.flatMap((run) => run.notes.map((note) => make("li", several && `${run.name}: `, note)));
byId("notes").append(...notes);
byId("notes").hidden = !notes.length;

const [leading, others] = charts(runs, browseSamples(runs));
byId("curves").append(...(leading.length ? leading : [make("p.card.empty", "No step has ended yet.")]));
byId("other-curves").append(...others);
byId("more").hidden = !others.length;
byId("timeline").append(...runs.map((run) => timeline(run, several)));
byId("settings").append(...settings(runs));
