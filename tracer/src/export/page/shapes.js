// What all parts of the page are built with. A string from the data only ever becomes a text node.

/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {(Node | string)[]} children
 * @returns {E}
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: (Node | string)[]) => HTMLElement} */
const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: (Node | string)[]) => SVGElement} */
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(attributes: Attributes, onClick: () => void, ...children: (Node | string)[]) => HTMLElement} */
function button(attributes, onClick, ...children) {
  const element = html("button", { type: "button", ...attributes }, ...children);
  element.addEventListener("click", onClick);
  return element;
}

/** @type {[number, string][]} */
const UNITS = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];

/**
 * Nanoseconds with three digits, as tracer prints them.
 * @type {(ns: number) => string}
 */
function duration(ns) {
  const [size, unit] = UNITS.find(([size]) => Math.abs(ns) >= size * 0.9995) ?? [1, "ns"];
  const value = Math.abs(ns) / size;
  const decimals = size === 1 ? 0 : Number(value < 9.995) + Number(value < 99.95);
  return ns === 0 ? "0" : `${(ns / size).toFixed(decimals)} ${unit}`;
}

/** @type {(part: number, whole: number) => string} */
function percent(part, whole) {
  const share = (100 * part) / whole;
  return part > 0 && share < 0.1 ? "<0.1%" : `${share.toFixed(part % whole ? 1 : 0)}%`;
}

/**
 * Round times between two, each with its label.
 * @type {(from: number, to: number, most: number) => [number, string][]}
 */
function ticks(from, to, most) {
  const power = 10 ** Math.floor(Math.log10(Math.max((to - from) / most, 1)));
  const step = [1, 2, 5].map((digit) => digit * power).find((step) => (to - from) / step <= most) ?? 10 * power;
  const [size, unit] = UNITS.find(([size]) => step * 10 >= size && Math.max(-from, to) >= size) ?? [1, "ns"];
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, n) => {
    const time = (first + n) * step;
    return [time, time === 0 ? "0" : `${time / size} ${unit}`];
  });
}

/**
 * Colours that mean lost time also have a pattern, for grey print and for the colour-blind.
 * @type {Record<string, string>}
 */
const PATTERNS = {
  rising: "M-2 2L2 -2M0 8L8 0M6 10L10 6",
  falling: "M-2 6L2 10M0 0L8 8M6 -2L10 2",
  crossed: "M0 8L8 0M0 0L8 8",
  upright: "M4 0V8",
};

/**
 * By what a bar stands for, its colour in the style sheet and its pattern.
 * @type {Record<string, [string, string?]>}
 */
const PAINTS = {
  vcpu_thread: ["blue"], vmm_thread: ["sky"], taker: ["red"], other_task: ["grey"],
  in_guest: ["blue"], in_exit: ["yellow"], held_up: ["orange", "falling"], steal: ["red", "rising"],
  throttled: ["purple", "crossed"], paused: ["slate", "upright"], running: ["blue"], stalled: ["sky", "falling"],
  waiting: ["red", "rising"], late: ["red", "rising"], asleep: ["pale"], step: ["blue"],
  slow_step: ["red", "rising"], guest: ["blue"], exit: ["yellow"], unknown: ["paper", "upright"],
};

/** @type {(paint: string) => string} */
const colourOf = (paint) => `var(--${PAINTS[paint][0]})`;

/** @type {(paint: string) => string} */
const fillOf = (paint) => (PAINTS[paint][1] ? `url(#${paint})` : colourOf(paint));

/** @type {() => SVGElement} */
function definitions() {
  const patterns = Object.entries(PAINTS).flatMap(([id, [colour, pattern]]) => pattern ? [
    svg("pattern", { id, width: 8, height: 8, patternUnits: "userSpaceOnUse" },
      svg("rect", { width: 8, height: 8, fill: `var(--${colour})` }),
      svg("path", { d: PATTERNS[pattern], class: "hatch" })),
  ] : []);
  const head = svg("marker", { id: "head", markerWidth: 7, markerHeight: 6, refX: 6, refY: 3, orient: "auto" },
    svg("path", { d: "M0 0L7 3L0 6z", fill: "var(--ink)" }));
  // A background for the words on a bar.
  const plate = svg("filter", { id: "plate", x: -0.02, y: 0.05, width: 1.04, height: 0.92 },
    svg("feFlood", { "flood-color": "var(--paper)", "flood-opacity": 0.9 }), svg("feComposite", { in: "SourceGraphic" }));
  return svg("svg", { class: "definitions", "aria-hidden": "true" }, head, plate, ...patterns);
}

/** @type {(entries: Iterable<[string, string]>) => HTMLElement} */
function legend(entries) {
  const items = [...entries].map(([paint, meaning]) =>
    html("li", {}, svg("svg", { width: 16, height: 12 }, svg("rect", { width: 16, height: 12, fill: fillOf(paint) })), meaning));
  return html("ul", { class: "legend" }, ...items);
}

/** @type {WeakMap<EventTarget, () => string>} */
const details = new WeakMap();

/** @type {<E extends Element>(element: E, detail: () => string) => E} */
const withDetail = (element, detail) => (details.set(element, detail), element);

/**
 * Shows the detail of whatever is under the pointer, or is tapped.
 * @type {() => HTMLElement}
 */
function tooltip() {
  const tip = html("div", { id: "tip", role: "tooltip", hidden: "" });
  /** @type {(event: PointerEvent) => void} */
  const show = (event) => {
    const detail = event.target && details.get(event.target);
    tip.hidden = !detail;
    tip.textContent = detail ? detail() : "";
    const left = Math.min(event.clientX + 12, document.documentElement.clientWidth - tip.offsetWidth - 8);
    const isLow = event.clientY + 16 + tip.offsetHeight > innerHeight;
    tip.style.translate = `${Math.max(left, 4)}px ${event.clientY + (isLow ? -8 - tip.offsetHeight : 16)}px`;
  };
  addEventListener("pointermove", show);
  addEventListener("pointerdown", show);
  addEventListener("scroll", () => (tip.hidden = true));
  return tip;
}
