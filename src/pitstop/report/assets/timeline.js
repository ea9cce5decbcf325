// A run's last steps as bars: what the engines, the trainer and the refit did when. A slider moves through the steps.

const STEPS_IN_VIEW = Math.min(12, Math.ceil(innerWidth / 100));

function timeline(run, named) {
  const { spans, pauses } = run.timeline;
  const heading = named && make("h3", runKey(run));
  if (!spans.length) return make("div.card", heading, make("p.empty", "No step has ended yet."));

  const phases = Object.keys(PHASES).filter((phase) => spans.some((span) => span.phase === phase));
  const lanes = phases.includes("generation") ? 1 + Math.max(...spans.map((span) => span.lane)) : 0;
  const tall = Math.min(lanes, 4) / (lanes || 1);
  const trainer = lanes * tall + 0.7;
  const rows = [["Engines", (lanes * tall) / 2, lanes], ["Trainer", trainer, true], ["Refit", trainer + 1.2, phases.includes("refit")]]
    .filter(([, , used]) => used);
  const rowOf = ({ phase, lane }) => ({ generation: (lane + 0.5) * tall, refit: trainer + 1.2 })[phase] ?? trainer;
  const bottom = rows.at(-1)[1] + 0.6;
  const steps = distinct(spans.map((span) => span.step));
  const slider = make("input");
  Object.assign(slider, { type: "range", max: steps.length - 1, value: steps.length - 1 });
  const readout = make("p.readout");
  const all = make("input");
  all.type = "checkbox";

  /** Returns the seconds in view, which have the slider's step in their middle where they can. */
  function inView() {
    const first = Math.max(0, Math.min(steps.length - STEPS_IN_VIEW, slider.value - Math.floor(STEPS_IN_VIEW / 2)));
    const wanted = all.checked ? steps : steps.slice(first, first + STEPS_IN_VIEW);
    const some = spans.filter(({ step }) => step >= wanted[0] && step <= wanted.at(-1));
    return [Math.min(...some.map((span) => span.start)), Math.max(...some.map((span) => span.start + span.seconds))];
  }

  function describe() {
    const step = steps[slider.value];
    const seconds = (phase) => sum(spans.filter((span) => span.step === step && span.phase === phase).map((span) => span.seconds));
    const parts = phases.filter(seconds).map((phase) => `${PHASES[phase]} ${duration(seconds(phase))}`);
    readout.textContent = slider.ariaValueText = `Step ${step}: ${parts.join(", ")}`;
  }

  function shapes() {
    const own = spans.filter((span) => span.step === steps[slider.value] && span.phase !== "generation");
    const [x0, x1] = [own[0]?.start, own.at(-1)?.start + own.at(-1)?.seconds];
    const band = { type: "rect", x0, x1, y0: 0, y1: 1, yref: "paper", layer: "below", fillcolor: colour("band"), line: { width: 0 } };
    return [band, ...pauses.map(([x]) => upright(x, colour("ink")))];
  }

  function bars(phase) {
    const some = spans.filter((span) => span.phase === phase);
    const label = (span) => ({ generation: String(span.step), train: String(span.step), rollout: "", refit: "" })[phase] ?? phase;
    return {
      type: "bar",
      orientation: "h",
      name: phase,
      base: some.map((span) => span.start),
      x: some.map((span) => span.seconds),
      y: some.map(rowOf),
      width: phase === "generation" ? 0.86 * tall : 0.86,
      customdata: some.map((span) => span.step),
      text: some.map(label),
      textposition: "inside",
      insidetextanchor: "middle",
      textangle: 0,
      textfont: { color: "#fff" },
      hovertext: some.map((span) => `step ${span.step}: ${PHASES[phase]}, ${duration(span.seconds)}`),
      hoverinfo: "text",
      // A refit may be far less than a pixel long; its outline keeps it in sight. Without waits, one parts the steps.
      marker: { color: colour(phase), line: { width: phase === "refit" || !lanes ? 1 : 0, color: colour(lanes ? phase : "card") } },
    };
  }
  const figure = () => ({
    traces: phases.map(bars),
    barmode: "overlay",
    dragmode: dragging("pan"),
    uniformtext: { mode: "hide", minsize: 10 },
    margin: { l: 8, r: 8, t: pauses.length ? 22 : 6, b: 24 },
    xaxis: { range: inView(), ticksuffix: " s", exponentformat: "none" },
    yaxis: { range: [bottom, -0.1], tickvals: rows.map(([, y]) => y), ticktext: rows.map(([name]) => name), showgrid: false },
    shapes: shapes(),
    annotations: pauses.map(([x, seconds]) => above(x, `${duration(seconds)} later`, colour("faint"))),
  });
  const drawing = plot(figure, {
    click: ({ points: [{ customdata }] }) => {
      slider.value = steps.indexOf(customdata);
      describe();
      Plotly.relayout(drawing, { shapes: shapes() });
    },
  });
  drawing.style.height = `${52 + 24 * bottom}px`;
  const controls = make("div.controls", make("label.grows", "Step", slider), make("label", all, "All steps"));
  controls.addEventListener("input", () => {
    describe();
    Plotly.relayout(drawing, { "xaxis.range": inView(), shapes: shapes() });
  });
  describe();
  return make("div.card", heading, make("div.legend", phases.map((phase) => key(phase, PHASES[phase]))), drawing, controls, readout);
}
