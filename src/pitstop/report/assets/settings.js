// The settings in which the runs differ, and then all of them.

function settings(runs) {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.settings)));
  const values = (key) => runs.map((run) => run.settings[key] ?? "–");
  const tableOf = (some) => table([["Key", ...runs.map(runKey)], ...some.map((key) => [key, ...values(key)])]);
  const all = make("details", make("summary", `All ${counted(keys.length, "setting")}`), tableOf(keys));
  if (runs.length === 1) return [all];
  const differing = keys.filter((key) => key !== "out" && new Set(values(key)).size > 1);
  return [
    differing.length ? tableOf(differing) : make("p.card.empty", "The recorded settings are the same."),
    make("p.faint", "A run does not record its environment variables or the code of its rewards, so those may differ too."),
    all,
  ];
}
