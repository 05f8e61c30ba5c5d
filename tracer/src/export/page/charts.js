// The heat map, the vCPUs' states and the histograms. Each stretches to the page's width by itself.

/**
 * @typedef {{name: string, findings: number[], cells: number[]}} HeatRow
 * @typedef {{ends: number[], rows: HeatRow[]}} HeatMap
 * @typedef {{name: string, states: [string, number][]}} Vcpu
 * @typedef {{title: string, bins: [number, number][], count: number, median: number, p99: number, max: number}} Histogram
 */

/** The shares of time from which on a cell of the heat map gets its next shade. */
const SHADES = [0, 0.01, 0.05, 0.2, 0.5];

/** @type {Record<string, string>} */
const STATES = {
  guest: "in the guest", running: "running", exit: "in exits", asleep: "asleep", paused: "paused",
  steal: "waiting for a CPU (steal)", unknown: "not recorded",
};

/** @type {(from: number, to: number, whole: number, fill: string) => SVGElement} */
const share = (from, to, whole, fill) =>
  svg("rect", { x: `${(100 * from) / whole}%`, width: `${(100 * (to - from)) / whole}%`, height: "100%", fill });

/** @type {(heat: HeatMap, length: number, onFinding: (position: number) => void) => Node[]} */
function heatMap({ ends, rows }, length, onFinding) {
  const lines = rows.flatMap(({ name, findings, cells }) => {
    const strip = svg("svg", { class: "strip heat", role: "img", "aria-label": name, "data-findings": findings.join(" ") });
    cells.forEach((lost, cell) => {
      const [from, to] = [ends[cell - 1] ?? 0, ends[cell]];
      const shade = SHADES.filter((least) => lost > least * (to - from)).length;
      const detail = () => `${name}\n${duration(lost)} lost from ${duration(from)} to ${duration(to)}`;
      if (shade) strip.append(withDetail(share(from, to, length, `var(--heat${shade})`), detail));
    });
    if (findings.length) strip.addEventListener("click", () => onFinding(findings[0]));
    return [html("div", { class: findings.length ? "name strong" : "name" }, name), strip];
  });
  const axis = ticks(0, length, 5).filter(([time]) => time < 0.93 * length).map(([time, label]) =>
    svg("text", { x: `${(100 * time) / length}%`, y: 13 }, label));
  const shades = SHADES.map((least, shade) => html("li", {},
    svg("svg", { width: 16, height: 12 }, share(0, 1, 1, `var(--heat${shade + 1})`)),
    least ? `over ${100 * least}%` : "some of a vCPU's time"));
  return [
    html("div", { class: "rows" }, ...lines, html("div"), svg("svg", { class: "axis" }, ...axis)),
    html("ul", { class: "legend" }, ...shades),
  ];
}

/** @type {(vcpus: Vcpu[], length: number) => Node[]} */
function vcpuStates(vcpus, length) {
  /** @type {Map<string, string>} */
  const shown = new Map();
  const lines = vcpus.flatMap(({ name, states }) => {
    const known = states.filter(([, time]) => time > 0);
    const summary = known.filter(([, time]) => time >= length / 200).map(([state, time]) => `${percent(time, length)} ${state}`);
    const strip = svg("svg", { class: "strip", role: "img", "aria-label": summary.join(", ") });
    let from = 0;
    for (const [state, time] of known) {
      const detail = () => `${name}\n${STATES[state]}: ${duration(time)}, ${percent(time, length)}`;
      strip.append(withDetail(share(from, (from += time), length, fillOf(state)), detail));
      shown.set(state, STATES[state]);
    }
    return [html("div", { class: "name" }, name), html("div", {}, strip, html("small", {}, summary.join(" · ")))];
  });
  return [html("div", { class: "rows" }, ...lines), legend(shown)];
}

/**
 * Its heights are logarithms, so that the rare slow case shows beside the many quick ones.
 * @type {(histogram: Histogram) => HTMLElement}
 */
function histogram({ title, bins, count, median, p99, max }) {
  const powers = bins.map(([power]) => power);
  const [first, last] = [Math.max(Math.min(...powers) - 1, 0), Math.max(...powers) + 2];
  const most = Math.max(...bins.map(([, count]) => count));
  /** @type {(power: number) => string} */
  const x = (power) => `${(100 * (power - first)) / (last - first)}%`;
  const bars = bins.map(([power, count]) => {
    const height = 4 + (72 * Math.log(count)) / Math.log(Math.max(most, 2));
    const bar = svg("rect", { x: x(power), width: x(first + 0.9), y: 80 - height, height, fill: "var(--blue)" });
    return withDetail(bar, () => `${count} from ${duration(2 ** power)} to ${duration(2 ** (power + 1))}`);
  });
  const every = Math.ceil((last - first) / 4);
  const labels = Array.from({ length: last - first - 1 }, (_, n) => first + 1 + n).filter((_, n) => n % every === 0)
    .map((power) => svg("text", { x: x(power), y: 95, "text-anchor": power - first < (last - first) / 10 ? "start" : "middle" }, duration(2 ** power)));
  const figures = `median ${duration(median)} · 99% ${duration(p99)} · longest ${duration(max)}`;
  return html("figure", {},
    html("figcaption", {}, html("b", {}, title), ` (${count})`, html("small", {}, figures)),
    svg("svg", { class: "histogram", role: "img", "aria-label": figures }, ...bars, ...labels));
}
