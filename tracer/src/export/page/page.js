// Puts the page together, and follows the reader's choice of a finding and a stall.

/**
 * @typedef {object} Finding
 * @property {string} headline
 * @property {string} cause
 * @property {string[]} evidence
 * @property {string} cure
 * @property {number[]} scenes
 * @property {Histogram} lengths
 *
 * @typedef {object} PageData
 * @property {string} title
 * @property {string[]} origin
 * @property {number} length
 * @property {string[]} summary
 * @property {Finding[]} findings
 * @property {number[]} spans
 * @property {number[]} wakeups
 * @property {number[]} requests
 * @property {HeatMap} heat
 * @property {Vcpu[]} vcpus
 * @property {Histogram[]} histograms
 * @property {string[]} notes
 *
 * @typedef {{name: string, scenes: number[], lengths?: Histogram}} Topic
 */

/** @type {(id: string) => any} */
const embedded = (id) => JSON.parse(document.getElementById(id)?.textContent ?? "");

/** @type {PageData} */
const data = embedded("data");
/** @type {Scene[]} */
const scenes = embedded("scenes");

/** @type {Topic[]} The findings come first. */
const topics = [
  ...data.findings.map(({ scenes, lengths }, position) => ({ name: `Finding ${position + 1}`, scenes, lengths })),
  ...[
    { name: "Slowest spans", scenes: data.spans },
    { name: "Worst wake-ups", scenes: data.wakeups },
    { name: "Worst requests", scenes: data.requests },
  ].filter((topic) => topic.scenes.length),
];

const [sceneChoice, stage, lengths] = [html("div", { class: "choice", id: "stall-choice" }), html("div"), html("div", { class: "figures" })];
const topicButtons = topics.map(({ name }, position) => button({}, () => showTopic(position), name));

/** @type {LaneView | undefined} */
let view;
addEventListener("beforeprint", () => view?.draw(PAPER));
addEventListener("afterprint", () => view?.draw());

/** @type {(buttons: Iterable<Element>, chosen: number) => void} */
const press = (buttons, chosen) =>
  [...buttons].forEach((one, position) => one.setAttribute("aria-pressed", String(position === chosen)));

/** @type {(position: number) => void} */
function showTopic(position) {
  const topic = topics[position];
  const own = topic.scenes.flatMap((scene) => scenes[scene] ?? []);
  /** @type {(rank: number) => void} */
  const showScene = (rank) => {
    press(sceneChoice.children, rank);
    view = own[rank] && new LaneView(own[rank]);
    stage.replaceChildren(view?.element ?? html("p", {}, "The page has no room to draw these. Choose fewer VMs, with --vm."));
    view?.draw();
  };
  sceneChoice.replaceChildren(...own.map(({ start, end, at }, rank) =>
    button({}, () => showScene(rank), `${duration(end - start)} at ${duration(at)}`)));
  lengths.replaceChildren(...(topic.lengths && topic.lengths.count > own.length ? [histogram(topic.lengths)] : []));
  press(topicButtons, position);
  press(document.querySelectorAll(".finding button"), position);
  for (const strip of document.querySelectorAll(".heat")) {
    strip.classList.toggle("chosen", strip.getAttribute("data-findings")?.split(" ").includes(String(position)));
  }
  showScene(0);
}

/** @type {(position: number) => void} */
function goToFinding(position) {
  showTopic(position);
  document.getElementById("stalls")?.scrollIntoView({ block: "nearest" });
}

/** @type {(finding: Finding, position: number) => HTMLElement} */
function findingCard({ headline, cause, evidence, cure }, position) {
  const card = html("li", { class: "finding" },
    html("button", { type: "button" }, `${position + 1}. ${headline}`), html("code", {}, cause),
    html("ul", {}, ...evidence.map((line) => html("li", {}, line))),
    html("p", {}, html("b", {}, "Try: "), cure));
  // Whoever selects text wants to copy it.
  card.addEventListener("click", () => getSelection()?.toString() || goToFinding(position));
  return card;
}

/** @type {(id: string, title: string, isWanted: unknown, content: () => Node[]) => HTMLElement[]} */
const section = (id, title, isWanted, content) => (isWanted ? [html("section", { id }, html("h2", {}, title), ...content())] : []);

document.body.append(
  definitions(),
  html("header", {},
    html("h1", {}, data.title),
    html("p", { class: "faint" }, [`${duration(data.length)} recorded`, ...data.origin].join(" · ")),
    ...data.summary.map((line) => html("p", {}, line))),
  html("main", {},
    ...section("findings", "Findings", data.findings.length, () => [html("ol", {}, ...data.findings.map(findingCard))]),
    ...section("stalls", "The worst stalls", topics.length, () =>
      [html("div", { class: "choice", id: "topic-choice" }, ...topicButtons), sceneChoice, stage, lengths]),
    ...section("heat", "Stalls over time", data.heat.rows.length, () => heatMap(data.heat, data.length, goToFinding)),
    ...section("vcpus", "Each vCPU's time", data.vcpus.length, () => vcpuStates(data.vcpus, data.length)),
    ...section("histograms", "How long things took", data.histograms.length, () => [
      html("div", { class: "figures" }, ...data.histograms.map(histogram)),
      html("p", { class: "faint" }, "Both axes are logarithmic."),
    ]),
    ...section("notes", "Notes", data.notes.length, () => data.notes.map((note) => html("p", {}, note)))),
  tooltip(),
);
if (topics.length) showTopic(0);
