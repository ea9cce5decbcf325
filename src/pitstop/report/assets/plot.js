// Draws with plotly, in the page's colours.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** plotly reads tags and entities in a label, and fields in a template. */
const plain = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

/** A finger has to scroll the page. */
const dragging = (mode) => (matchMedia("(pointer: coarse)").matches ? false : mode);

/**
 * `figure` returns the traces and the layout. It is called once the element has a size, and when the colours change.
 * `listeners` has functions for plotly's events.
 */
function plot(figure, listeners = {}) {
  const element = make("div.plot");
  function draw() {
    const { traces, xaxis, yaxis, ...rest } = figure();
    const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
    const layout = {
      margin: { l: 8, r: 8, t: 10, b: 24 },
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("faint") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink") }, namelength: -1 },
      showlegend: false,
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...yaxis },
      ...rest,
    };
    Plotly.react(element, traces, layout, { displayModeBar: false, showTips: false });
  }
  new ResizeObserver(() => {
    if (!element.offsetWidth) return;
    if (element.data) return Plotly.Plots.resize(element);
    draw();
    for (const [event, listener] of Object.entries(listeners)) element.on(`plotly_${event}`, listener);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  }).observe(element);
  return element;
}

const upright = (x, color) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { color, width: 1, dash: "dot" } });
const above = (x, text, color) => ({ x, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, text, font: { color } });
