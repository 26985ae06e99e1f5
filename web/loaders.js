/** Keeps each SBA Loader's `hashes` up to date, and its name pointing at the recorded file. */
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { outsideUndo, placesOf, setValue, widgetFor } from "./graph.js";
import { ask, tell } from "./server.js";

let asked = []; // the uses as they were after the last look-up
let turn = Promise.resolve();

const hashesWidget = (node) => node.widgets.find((widget) => widget.name === "hashes");

/** By name: { sha256, tail, source }. */
function hashesOf(node) {
  try {
    return new Map(Object.entries(JSON.parse(hashesWidget(node).value)));
  } catch {
    return new Map(); // nothing is recorded yet
  }
}

function setHashes(node, hashes) {
  hashesWidget(node).value = hashes.size ? JSON.stringify(Object.fromEntries(hashes)) : "";
}

/** `name` is undefined where another node computes it, or where there is none to choose. */
function currentUses() {
  return Array.from(placesOf("SBALoader"), (place) => {
    const widget = widgetFor(place, "adapter_name");
    const name = (typeof widget?.value === "string" && widget.value) || undefined;
    return { ...place, widget, name, recorded: hashesOf(place.node).get(name) };
  });
}

function areSame(ours, theirs) {
  const said = ({ name, recorded }) => JSON.stringify([name, recorded]);
  const same = (use, at) => use.node === theirs[at].node && said(use) === said(theirs[at]);
  return ours.length === theirs.length && ours.every(same);
}

function isListed({ widget, name }) {
  const { values } = widget.options;
  return !Array.isArray(values) || values.includes(name);
}

export function wanted(uses) {
  return { adapters: uses.map(({ name, recorded }) => ({ name, recorded })) };
}

function take(uses, answers) {
  const hashes = new Map(uses.map(({ node }) => [node, new Map()]));
  for (const use of uses.filter(({ name }) => name)) {
    const { name, identity, origin } = (use.answer = answers.shift());
    if (identity) {
      use.recorded = { ...identity, source: use.recorded?.source ?? origin };
      if (use.widget.value !== name) {
        tell("info", "Adapter found", `${use.name} is ${name} here.`);
        setValue(use.widget, name);
      }
      use.name = name;
    }
    if (use.recorded) hashes.get(use.node).set(use.name, use.recorded);
  }
  for (const [node, own] of hashes) setHashes(node, own);
}

async function lookUpOnce(always) {
  const uses = currentUses();
  if (!always && areSame(uses, asked)) return asked;
  const named = uses.filter(({ name }) => name);
  const answers = !named.length
    ? []
    : await ask("look_up", wanted(named)).catch(({ message }) =>
        named.map(() => ({ error: message })),
      );
  if (!areSame(uses, currentUses())) return lookUpOnce(true); // edited while we waited
  outsideUndo(() => take(uses, answers));
  for (const [node, own] of Map.groupBy(uses, (use) => use.node)) node.showCard(own);
  asked = uses;
  if (uses.some((use) => use.answer?.identity && !isListed(use))) await refreshLists();
  return uses;
}

/** Every use of an adapter, with the server's `answer` about its file. */
export function lookUp(always = true) {
  const next = () => lookUpOnce(always);
  return (turn = turn.then(next, next));
}

/** Waits only where ComfyUI is about to call a file missing that may just have moved. */
export async function lookUpAfterLoading() {
  const done = lookUp();
  if (currentUses().some((use) => use.name && !isListed(use))) await done;
}

/** Record `entry` for a name. With none, the file that has the name now is recorded. */
export function record(node, name, entry) {
  const hashes = hashesOf(node);
  if (entry) hashes.set(name, entry);
  else hashes.delete(name);
  setHashes(node, hashes);
  return lookUp();
}

/** As the R key does, without its messages. */
export function refreshLists() {
  return app.reloadNodeDefs();
}

export function watchLoaders() {
  api.addEventListener("graphChanged", () => lookUp(false));
  // Whatever is queued or exported, and so every picture, carries the hashes.
  const { graphToPrompt } = app;
  app.graphToPrompt = async function (...given) {
    await lookUp();
    return graphToPrompt.apply(this, given);
  };
}
