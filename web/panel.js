/** The live panel on SBA Train. Each message from the server holds all that it shows. */
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { chart } from "./chart.js";
import { addWidget, element } from "./dom.js";
import { placesOf } from "./graph.js";
import { refreshLists } from "./loaders.js";
import { ask } from "./server.js";

const HEIGHT = 420;
const ENDINGS = { finished: "Finished", stopped: "Stopped", failed: "Failed" };
const runs = new Map(); // the latest last

const keyOf = (workflow, node) => JSON.stringify([workflow, node]);

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function heading({ state, phase: { phase, done, total } }) {
  if (state !== "running") return ENDINGS[state];
  return phase === "Training" || total < 2 ? phase : `${phase}: ${done} of ${total}`;
}

function figures({ state, step, steps, seconds_a_step: pace, seconds_left: left, memory }) {
  const gigabytes = (bytes) => (bytes / 1e9).toFixed(1);
  const speed = pace < 1 ? `${(1 / pace).toFixed(1)} steps/s` : `${pace.toFixed(1)} s/step`;
  return Object.entries({
    Step: steps && `${step.toLocaleString()} / ${steps.toLocaleString()}`,
    Speed: pace && speed,
    "Time left": state === "running" && left !== null && duration(left),
    [memory.kind]: `${gigabytes(memory.used)} / ${gigabytes(memory.total)} GB`,
  }).map(([name, value]) =>
    element("div", {}, element("div.sba-quiet", {}, name), element("b", {}, value || "–")),
  );
}

function pictures(previews) {
  if (!previews) return [element("div.sba-quiet", {}, "Write preview_prompts to see pictures.")];
  const links = previews.files.map(({ prompt, filename, subfolder }) => {
    const href = api.apiURL(`/view?${new URLSearchParams({ type: "output", filename, subfolder })}`);
    const picture = element("img", { src: href, alt: prompt, draggable: false });
    return element("a", { href, target: "_blank", title: prompt }, picture);
  });
  const grid = element("div.sba-pictures", {}, ...links);
  grid.style.setProperty("--sba-columns", Math.min(links.length, links.length > 10 ? 6 : 4));
  const title = previews.step ? `Step ${previews.step.toLocaleString()}` : "Base model";
  return [element("div.sba-quiet", {}, title), grid];
}

export function addPanel(node) {
  const [title, bar] = [element("b.sba-state"), element("progress", { value: 0 })];
  const [numbers, charts] = [element("div.sba-between sba-figures"), element("div.sba-charts")];
  const [previews, notes] = [element("div.sba-previews"), element("div.sba-notes")];
  const parts = [element("div.sba-row", {}, title, bar), numbers, charts, previews, notes];
  const panel = element("div.sba-panel", {}, ...parts);
  addWidget(node, "panel", panel, HEIGHT);
  // The panel stands in for the output pictures, in each of the renderers.
  node.hideOutputImages = true;
  node.onDrawBackground = () => {};

  let shown = {};
  node.showRun = (run) => {
    if (run === shown) return;
    const isNew = (key) => JSON.stringify(run?.[key]) !== JSON.stringify(shown?.[key]);
    panel.dataset.state = run?.state ?? "idle";
    title.textContent = run ? heading(run) : "Not started";
    bar.value = run?.steps ? run.step / run.steps : 0;
    numbers.replaceChildren(...(run ? figures(run) : []));
    charts.replaceChildren(
      chart("Loss, smoothed", "loss", run?.smoothed ?? [], run?.loss),
      chart("Validation loss", "validation", run?.validation ?? []),
    );
    if (!run || isNew("previews")) previews.replaceChildren(...pictures(run?.previews));
    if (isNew("notes")) {
      notes.textContent = run?.notes.join("\n") ?? "";
      notes.scrollTop = run?.state === "finished" ? 0 : notes.scrollHeight;
    }
    shown = run;
  };
  node.showRun();
}

export function showRuns() {
  const order = [...runs.values()];
  for (const [node, places] of Map.groupBy(placesOf("SBATrain"), (place) => place.node)) {
    const own = places.map(({ id }) => runs.get(keyOf(app.rootGraph.id, id)));
    node.showRun(order.findLast((run) => own.includes(run)));
  }
}

function keep(run) {
  const key = keyOf(run.workflow, run.node);
  runs.delete(key);
  runs.set(key, run);
}

async function catchUp() {
  for (const run of runs.values()) {
    if (run.state === "running") runs.set(keyOf(run.workflow, run.node), { ...run, state: "stopped" });
  }
  (await ask("runs")).forEach(keep); // a server that has restarted knows of none
  showRuns();
}

// At once: on a reload in mid-run, messages arrive before any extension is set up.
api.addEventListener("sba.run", ({ detail: run }) => {
  keep(run);
  showRuns();
  if (["stopped", "failed"].includes(run.state)) refreshLists(); // it has left an adapter
});

export function watchRuns() {
  // A result from ComfyUI's cache sends no messages, and may have been another workflow's.
  api.addEventListener("executed", ({ detail }) => {
    const [run] = detail.output?.sba_run ?? [];
    if (!run || run.job === detail.prompt_id) return;
    keep({ ...run, workflow: app.rootGraph.id, node: detail.node });
    showRuns();
  });
  api.addEventListener("reconnected", catchUp);
  catchUp();
}
