// Draws with plotly, in the page's colours.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** plotly reads tags and entities in a label, and fields in a template. */
const plain = (text) => text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);

/** `figure` returns the traces and the layout. It is called once the element has a size, and when the colours change. */
function plot(figure, onClick) {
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
    if (onClick) element.on("plotly_click", ({ points }) => onClick(points[0]));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  }).observe(element);
  return element;
}
