// A run's last steps as bars: what the engines, the trainer and the refit did when.

const STEPS_IN_VIEW = Math.min(12, Math.ceil(innerWidth / 100));

function timeline(run, named) {
  const { spans, pauses } = run.timeline;
  const heading = named && make("h3", runKey(run));
  if (!spans.length) return make("div.card", heading, make("p.empty", "No step has ended yet."));

  const lanes = 1 + Math.max(...spans.map((span) => span.lane));
  const tall = Math.min(lanes, 4) / lanes;
  const rows = { rollout: lanes * tall + 0.7, train: lanes * tall + 0.7, refit: lanes * tall + 1.9 };
  const phases = ["generation", ...Object.keys(rows)];
  const recent = spans.filter((span) => span.step > spans.at(-1).step - STEPS_IN_VIEW);
  const range = [Math.min(...recent.map((span) => span.start)), Math.max(...recent.map((span) => span.start + span.seconds))];

  function bars(phase) {
    const some = spans.filter((span) => span.phase === phase);
    return {
      type: "bar",
      orientation: "h",
      name: phase,
      base: some.map((span) => span.start),
      x: some.map((span) => span.seconds),
      y: some.map((span) => rows[phase] ?? (span.lane + 0.5) * tall),
      width: phase in rows ? 0.86 : 0.86 * tall,
      text: some.map((span) => (phase === "generation" || phase === "train" ? String(span.step) : "")),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      textfont: { color: "#fff" },
      hovertext: some.map((span) => `step ${span.step}: ${PHASES[phase]}, ${duration(span.seconds)}`),
      hoverinfo: "text",
      // A refit may be far less than a pixel long; its outline keeps it in sight.
      marker: { color: colour(phase), line: { width: 1, color: colour(phase === "refit" ? phase : "card") } },
    };
  }
  const element = plot(() => ({
    traces: phases.map(bars),
    barmode: "overlay",
    dragmode: "pan",
    uniformtext: { mode: "hide", minsize: 10 },
    margin: { l: 8, r: 8, t: pauses.length ? 22 : 6, b: 24 },
    xaxis: { range: [...range], ticksuffix: " s", exponentformat: "none" },
    yaxis: {
      range: [rows.refit + 0.6, -0.1],
      tickvals: [(lanes * tall) / 2, rows.train, rows.refit],
      ticktext: ["Engines", "Trainer", "Refit"],
      showgrid: false,
    },
    shapes: pauses.map(([x]) =>
      ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color: colour("ink"), width: 1, dash: "dot" } })),
    annotations: pauses.map(([x, seconds]) =>
      ({ x, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, text: `${duration(seconds)} later` })),
  }));
  element.style.height = `${112 + 24 * lanes * tall}px`;
  return make("div.card", heading, make("div.legend", phases.map((phase) => key(phase, PHASES[phase]))), element);
}
