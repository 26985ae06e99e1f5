/** What each adapter did in the last run, and wiring a loader's CLIP so that its lock can read. */
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { placesOf } from "./graph.js";
import { ask, tell } from "./server.js";

const UNUSED = { state: "unused", text: "Did not act: it is off, or reached no sampler.", notes: [] };
const PLAIN = ["open", "unlocked"];
const jobs = new Map(); // the server's answer about the latest job, by workflow

export function showUsage() {
  const job = jobs.get(app.rootGraph.id);
  const places = Map.groupBy([...placesOf("SBALoader")], ({ node }) => node);
  for (const [node, own] of places) {
    const ids = own.map(({ id }) => id).filter((id) => job?.nodes.includes(id));
    const reports = job?.reports.filter((report) => ids.includes(report.node)) ?? [];
    node.showUsage(ids.length && !reports.length ? [UNUSED] : reports);
  }
}

async function afterJob({ detail }) {
  const job = await ask("usage", { job: detail.prompt_id });
  jobs.set(job.workflow, job);
  showUsage();
  if (job.workflow !== app.rootGraph.id) return;
  // An adapter straight from SBA Train or SBA Inject has no card.
  const cards = Array.from(placesOf("SBALoader"), ({ id }) => id);
  const others = job.reports.filter(({ node }) => !cards.includes(node));
  const remarks = others.filter(({ state, notes }) => !PLAIN.includes(state) || notes.length);
  for (const text of new Set(remarks.map(({ text, notes }) => [text, ...notes].join(" ")))) {
    tell("info", "About an adapter", text);
  }
}

export function isPlain({ state }) {
  return PLAIN.includes(state);
}

const slot = (slots, type) => slots.findIndex((each) => each.type === type);
const origin = (node, type) => {
  const link = node.graph.getLink(node.inputs[slot(node.inputs, type)]?.link);
  return link && !link.originIsIoNode ? link : null;
};

/** The nodes that lead to `node`, or with `forward` those that it leads to. */
function reached(node, forward) {
  const found = new Set([node]);
  for (const each of found) {
    const slots = forward ? each.outputs : each.inputs;
    for (const id of slots?.flatMap(({ link, links }) => links ?? link ?? []) ?? []) {
      const link = node.graph.getLink(id);
      const next = node.graph.getNodeById(forward ? link?.target_id : link?.origin_id);
      if (next) found.add(next);
    }
  }
  return found;
}

/** Send the CLIP of the prompts that are sampled with this loader's model through the loader. */
export function wireClip(loader) {
  const { graph } = loader;
  const before = reached(loader, false);
  const samplers = [...reached(loader, true)].filter((n) => slot(n.inputs, "CONDITIONING") >= 0);
  const encoders = [...new Set(samplers.flatMap((sampler) => [...reached(sampler, false)]))].filter(
    (node) => !before.has(node) && slot(node.outputs, "CONDITIONING") >= 0 && origin(node, "CLIP"),
  );
  const after = reached(loader, true);
  const keyOf = (link) => `${link.origin_id} ${link.origin_slot}`;
  const own = origin(loader, "CLIP");
  const links = encoders.map((node) => origin(node, "CLIP"));
  // A CLIP that has passed a node behind the loader, such as Load LoRA, is taken from before that.
  const sources = links.map((link) => {
    for (let hops = 0; link && hops < 100; hops++) {
      const node = graph.getNodeById(link.origin_id);
      if (node === loader || !after.has(node)) return link;
      link = origin(node, "CLIP");
    }
  });
  const loose = sources.filter((link) => link && link.origin_id !== loader.id);
  const source = own ?? loose[0];
  const moved = loose.filter((link) => keyOf(link) === keyOf(source));
  if (!moved.length) {
    tell("warn", "Wire it by hand", "Connect CLIP to this node, and its CLIP to the text encoders.");
    return;
  }
  graph.beforeChange();
  const targets = new Map(moved.map((link) => [link.id, [link.target_id, link.target_slot]]));
  graph.getNodeById(source.origin_id).connect(source.origin_slot, loader, slot(loader.inputs, "CLIP"));
  for (const [id, input] of targets.values()) {
    loader.connect(slot(loader.outputs, "CLIP"), graph.getNodeById(id), input);
  }
  graph.afterChange();
  app.extensionManager.workflow.activeWorkflow?.changeTracker.captureCanvasState();
  loader.showUsage([{ state: "open", text: "Wired. Run again.", notes: [] }]);
}

export function watchUsage() {
  for (const end of ["success", "error", "interrupted"]) {
    api.addEventListener(`execution_${end}`, afterJob);
  }
}
