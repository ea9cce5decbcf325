// Fills the page.

const data = JSON.parse(byId("data").textContent);
const runs = data.runs.map((run, index) => ({ ...run, index, settings: data.settings[index] }));
const several = runs.length > 1;

function leaveOut(section) {
  byId(section).hidden = document.querySelector(`nav a[href="#${section}"]`).hidden = true;
}

document.title = `${runs.map((run) => run.name).join(", ")} · Pitstop`;
byId("written").append(`as of ${new Date(data.written * 1e3).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`);
byId("headline").append(...headline(runs));

const notes = runs.flatMap((run) => run.notes.map((note) => make("li", several && `${run.name}: `, note)));
byId("notes").append(...notes);
byId("notes").hidden = !notes.length;

const onSamples = browseSamples(runs, data.asked);
if (runs.every(isSupervised)) leaveOut("samples");
byId("hint").append(runs.every(isSupervised) ? "." : " to reach its samples.");

const [leading, others] = trainingCharts(runs, onSamples);
byId("learning").append(leading.length ? chartGrid(runs, leading) : make("p.card.empty", "No step has ended yet."));
byId("more").append(chartGrid(runs, others));
byId("more").hidden = !others.length;

const validated = runs.filter((run) => run.validation.points.length);
if (validated.length) showValidation(validated, several, onSamples);
else leaveOut("validation");

byId("timeline").append(...runs.map((run) => timeline(run, several)));
byId("settings").append(...settings(runs));
if (askedFor(data.asked)) requestAnimationFrame(() => byId("samples").scrollIntoView());
