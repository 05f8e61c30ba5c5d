// One scene's lanes, which zoom and pan.

/**
 * @typedef {{group: string, name: string, bars: [number, number, number][]}} Lane
 * @typedef {{from: [number, number], to: [number, number], text: string}} Arrow
 * @typedef {object} Scene Its times count from the start of its window.
 * @property {string} title
 * @property {string[]} details
 * @property {number} at
 * @property {string} moment
 * @property {number} length
 * @property {number} start
 * @property {number} end
 * @property {[string, string] | null} marks
 * @property {number} grain
 * @property {[string, string, string][]} looks Each is a paint, its meaning, and words of its own.
 * @property {Lane[]} lanes
 * @property {Arrow[]} chain
 */

/** In pixels. */
const BAR = 18, LINE = 22, LETTER = 6.6;
/** Below this width, a lane's name is above it and not beside it. */
const NARROW = 560;
/** A narrower bar has no room for a pattern, each of which makes a printed page larger. */
const HATCHED = 6;
/** The width that the lanes are printed at, whatever the screen's is. */
const PAPER = 800;
/** The least time that the lanes show, in nanoseconds. */
const CLOSEST = 200;

class LaneView {
  /** @param {Scene} scene */
  constructor(scene) {
    this.scene = scene;
    /** The times at the two edges. */
    this.from = 0;
    this.to = scene.length;
    /** Where the lanes begin, and how wide they are. */
    this.left = 0;
    this.plot = 1;
    this.canvas = svg("svg", { class: "lanes", tabindex: 0, role: "img", "aria-label": scene.title });
    this.range = html("output");
    this.listen();
    this.element = html("div", { class: "scene" },
      html("h3", {}, scene.title),
      html("p", {}, [...scene.details, `It begins ${duration(scene.at)} into the recording, at ${scene.moment}.`].join(" ")),
      this.tools(), this.canvas, legend(this.meanings()), ...this.chain());
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(this.element);
  }

  /** @returns {Map<string, string>} */
  meanings() {
    /** @type {Map<string, [string, Set<string>]>} */
    const byLook = new Map();
    for (const [paint, meaning] of this.scene.looks) {
      const look = String(PAINTS[paint]);
      byLook.set(look, [paint, (byLook.get(look)?.[1] ?? new Set()).add(meaning)]);
    }
    return new Map([...byLook.values()].map(([paint, meanings]) => [paint, [...meanings].join(" / ")]));
  }

  /** @returns {HTMLElement} */
  tools() {
    /** @type {[string, string, () => void][]} */
    const actions = [
      ["+", "Zoom in", () => this.zoom(0.5)], ["−", "Zoom out", () => this.zoom(2)],
      ["←", "Earlier", () => this.pan(-0.25)], ["→", "Later", () => this.pan(0.25)],
      ["All", "Show all", () => this.show(0, this.scene.length)],
    ];
    const buttons = actions.map(([sign, name, act]) => button({ "aria-label": name, title: name }, act, sign));
    return html("div", { class: "tools" }, ...buttons, this.range);
  }

  /** @returns {HTMLElement[]} */
  chain() {
    const links = this.scene.chain.map(({ from, to, text }) => {
      const margin = Math.max(to[1] - from[1], 20_000);
      return html("li", {}, button({ class: "link" }, () => this.show(from[1] - margin, to[1] + margin), text));
    });
    return links.length ? [html("h4", {}, "The chain of wake-ups"), html("ol", { class: "chain" }, ...links)] : [];
  }

  /** @returns {void} */
  listen() {
    const canvas = this.canvas;
    /** @type {(x: number) => number} */
    const place = (x) => (x - canvas.getBoundingClientRect().left - this.left) / this.plot;
    canvas.addEventListener("wheel", (event) => {
      const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      // With nothing more to show, the wheel scrolls the page.
      if (!isSideways && event.deltaY > 0 && this.to - this.from >= this.scene.length) return;
      event.preventDefault();
      if (isSideways) this.pan(event.deltaX / this.plot);
      else this.zoom(Math.exp(Math.max(-0.5, Math.min(event.deltaY / 200, 0.5))), place(event.clientX));
    }, { passive: false });
    canvas.addEventListener("dblclick", (event) => this.zoom(0.25, place(event.clientX)));

    /** @type {Map<number, number>} Where each finger, or the mouse, is held down. */
    const held = new Map();
    canvas.addEventListener("pointerdown", (event) => held.set(event.pointerId, event.clientX));
    canvas.addEventListener("pointermove", (event) => {
      const before = held.get(event.pointerId);
      if (before === undefined || before === event.clientX) return;
      canvas.setPointerCapture(event.pointerId);
      const other = [...held].find(([id]) => id !== event.pointerId)?.[1];
      if (other === undefined) this.pan((before - event.clientX) / this.plot);
      else this.zoom((Math.abs(before - other) + 1) / (Math.abs(event.clientX - other) + 1), place(other));
      held.set(event.pointerId, event.clientX);
    });
    for (const end of /** @type {const} */ (["pointerup", "pointercancel", "pointerleave"])) {
      canvas.addEventListener(end, (event) => held.delete(event.pointerId));
    }
    /** @type {Record<string, () => void>} */
    const keys = {
      "+": () => this.zoom(0.5), "-": () => this.zoom(2), ArrowLeft: () => this.pan(-0.1), ArrowRight: () => this.pan(0.1),
    };
    canvas.addEventListener("keydown", (event) => keys[event.key]?.());
  }

  /**
   * @param {number} factor
   * @param {number} fixed The share of the width at which the time stays the same.
   * @returns {void}
   */
  zoom(factor, fixed = 0.5) {
    const [length, at] = [this.to - this.from, Math.max(0, Math.min(fixed, 1))];
    const [time, wanted] = [this.from + at * length, Math.max(length * factor, CLOSEST)];
    this.show(time - at * wanted, time + (1 - at) * wanted);
  }

  /**
   * @param {number} widths
   * @returns {void}
   */
  pan(widths) {
    const shift = widths * (this.to - this.from);
    this.show(this.from + shift, this.to + shift);
  }

  /**
   * @param {number} from
   * @param {number} to
   * @returns {void}
   */
  show(from, to) {
    const length = Math.min(to - from, this.scene.length);
    this.from = Math.max(0, Math.min(from, this.scene.length - length));
    this.to = this.from + length;
    this.draw();
  }

  /**
   * @param {number} time
   * @returns {number}
   */
  x(time) {
    return this.left + (this.plot * (time - this.from)) / (this.to - this.from);
  }

  /**
   * @param {Lane} lane
   * @param {number} y
   * @returns {SVGElement[]}
   */
  bars(lane, y) {
    return lane.bars.filter(([start, length]) => start < this.to && start + length > this.from).flatMap(([start, length, look]) => {
      const [paint, meaning, words] = this.scene.looks[look];
      const x = this.x(Math.max(start, this.from));
      const width = Math.max(this.x(Math.min(start + length, this.to)) - x, 0.5);
      const detail = () => [lane.name, words, `${meaning}: ${duration(length)}, from ${duration(start - this.scene.start)}`].filter(Boolean).join("\n");
      const bar = withDetail(svg("rect", { x, y, width, height: BAR, fill: width < HATCHED ? colourOf(paint) : fillOf(paint) }), detail);
      if (!words || width < 9 * LETTER) return [bar];
      return [bar, svg("text", { x: x + 5, y: y + 13, class: "words", filter: "url(#plate)" }, clipped(words, width - 10))];
    });
  }

  /**
   * @param {number} width
   * @returns {void}
   */
  draw(width = this.element.clientWidth) {
    const { lanes, chain, marks, start, end, grain } = this.scene;
    if (!width) return;
    const isNarrow = width < NARROW;
    this.left = isNarrow ? 0 : Math.min(200, width / 4);
    this.plot = width - this.left;

    let y = 40;
    /** @type {SVGElement[]} */
    const parts = [];
    const middles = lanes.map((lane, position) => {
      if (lane.group !== lanes[position - 1]?.group) {
        parts.push(svg("text", { y: y + 15, class: "group" }, lane.group));
        y += LINE;
      }
      const name = clipped(lane.name, isNarrow ? width : this.left - 16);
      parts.push(withDetail(svg("text", { x: isNarrow ? 0 : 8, y: y + (isNarrow ? 10 : 13) }, name), () => lane.name));
      y += isNarrow ? 14 : 0;
      parts.push(...this.bars(lane, y));
      return (y += LINE) - LINE + BAR / 2;
    });
    const grid = ticks(this.from - start, this.to - start, Math.max(this.plot / 100, 2)).flatMap(([time, label]) => {
      const x = this.x(start + time);
      const line = svg("path", { d: `M${x} 20V${y}`, class: "grid" });
      return x + (label.length + 2) * LETTER < width ? [line, svg("text", { x: x + 3, y: 31, class: "faint" }, label)] : [line];
    });
    const lines = (marks ?? []).flatMap((label, position) => {
      const x = this.x(position ? end : start);
      const isAtTheRight = x + label.length * LETTER > width;
      return x < this.left || x > width ? [] : [
        svg("path", { d: `M${x} 2V${y}`, class: "mark" }),
        svg("text", { x: x + (isAtTheRight ? -4 : 4), y: 12, "text-anchor": isAtTheRight ? "end" : "start" }, label),
      ];
    });
    const arrows = chain.filter(({ from, to }) => from[1] < this.to && to[1] > this.from).flatMap(({ from, to, text }) => {
      /** @type {(time: number) => string} The point of the arrow at a time that is in sight. */
      const point = (time) => {
        const shown = Math.max(this.from, Math.min(time, this.to));
        const done = shown === time ? Number(time === to[1]) : (shown - from[1]) / (to[1] - from[1]);
        return `${this.x(shown)} ${middles[from[0]] + done * (middles[to[0]] - middles[from[0]])}`;
      };
      const d = `M${from[1] === to[1] ? `${this.x(from[1])} ${middles[from[0]]}` : point(from[1])}L${point(to[1])}`;
      const head = to[1] <= this.to ? "url(#head)" : "none";
      return [withDetail(svg("path", { d, class: "halo" }), () => text), svg("path", { d, class: "arrow", "marker-end": head })];
    });
    this.canvas.setAttribute("viewBox", `0 0 ${width} ${y}`);
    this.canvas.replaceChildren(...grid, ...parts, ...lines, ...arrows);
    const rounding = grain > 1 ? `, in busy lanes to the nearest ${duration(grain)}` : "";
    this.range.textContent = `${duration(this.to - this.from)} from ${duration(Math.round(this.from - start))}${rounding}`;
  }
}

/** @type {(text: string, width: number) => string} */
function clipped(text, width) {
  const [letters, most] = [[...text], Math.floor(width / LETTER)];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
}
