/** The card on SBA Loader. */
import { app } from "../../scripts/app.js";
import { addWidget, button, element } from "./dom.js";
import { lookUp, record } from "./loaders.js";
import { ask, reporting } from "./server.js";
import { isPlain, wireClip } from "./usage.js";

const HEIGHT = 216;

function triggerRow(trigger) {
  if (!trigger) return element("div.sba-quiet", {}, "No trigger word");
  const field = element("input.sba-trigger", { value: trigger, readOnly: true, title: "Trigger" });
  const copy = button("Copy", "Copy the trigger", () => {
    field.select();
    document.execCommand("copy"); // navigator.clipboard is missing on a ComfyUI across a network
    field.blur();
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  });
  return element("div.sba-row", {}, field, copy);
}

function openWorkflow({ name, recorded }) {
  return reporting("The workflow cannot be opened", async () => {
    const { text } = await ask("embedded_workflow", { name, recorded });
    await app.handleFile(new File([text], `${name.split("/").pop().replace(/\.\w+$/, "")}.json`));
  });
}

async function askForSource({ node, name, recorded }) {
  const source = await app.extensionManager.dialog.prompt({
    title: "Source",
    message: "Where can people who lack this file get it? A link, or a few words.",
    defaultValue: recorded.source,
  });
  if (source !== null) record(node, name, { ...recorded, source });
}

function found(use) {
  const { thumbnail, trigger, locked, rank, bases, steps, base_model, has_workflow } = use.answer;
  const facts = [`Rank ${rank}`, `${bases} bases`, steps && `${steps} steps`].filter(Boolean);
  const line = (text) => element("div.sba-line", { title: text }, text);
  const actions = [
    has_workflow && button("Open workflow", "The one that made it", () => openWorkflow(use)),
    button("Source…", "Say where others can get this file", () => askForSource(use)),
  ];
  return [
    thumbnail && element("img.sba-thumbnail", { src: thumbnail, alt: "" }),
    element(
      "div.sba-column",
      {},
      triggerRow(trigger),
      line(locked ? "Acts only on prompts with the trigger" : "Acts on every prompt"),
      line(facts.join(" · ")),
      line(`Base model: ${base_model || "not recorded"}`),
      element("div.sba-row", {}, ...actions),
    ),
  ];
}

function missing({ node, name, recorded, answer }) {
  const link = /^https:\/\/\S+$/.test(recorded?.source) && URL.parse(recorded.source);
  const opening = { href: link?.href, target: "_blank", rel: "noopener noreferrer" };
  const actions = [
    link && element("a", opening, `Open ${link.host}`),
    answer.replaceable &&
      button("Use this file anyway", "Forget the recorded hash", () => record(node, name)),
  ].filter(Boolean);
  return [
    element(
      "div.sba-column",
      {},
      element("div.sba-problem", { role: "alert" }, answer.error),
      actions.length && element("div.sba-row", {}, ...actions),
    ),
  ];
}

/** What the adapter did in the last run. Two samplers that agree are told once. */
function usageLines(node, reports) {
  const distinct = new Map(reports.map((report) => [report.text, report]));
  const notes = new Set(reports.flatMap((report) => report.notes));
  const wire = () => button("Wire CLIP", "Send the CLIP through this node", () => wireClip(node));
  return [
    ...Array.from(distinct.values(), (report) =>
      element(
        isPlain(report) ? "div.sba-quiet" : "div.sba-remark",
        {},
        report.text,
        report.state === "unrouted" && wire(),
      ),
    ),
    ...Array.from(notes, (note) => element("div.sba-remark", {}, note)),
  ];
}

export function addCard(node) {
  const card = element("div.sba-card");
  const usage = element("div.sba-usage", { role: "status" });
  addWidget(node, "card", element("div.sba-loader", {}, card, usage), HEIGHT);
  node.showUsage = (reports) => usage.replaceChildren(...usageLines(node, reports));
  let shown;
  /** A loader in a subgraph has a use for each instance. One that is in trouble comes first. */
  node.showCard = (uses) => {
    const use = uses.find(({ answer }) => answer?.error) ?? uses[0];
    const { answer, widget, name, recorded } = use;
    if (shown === (shown = JSON.stringify([answer, name, recorded, !widget]))) return;
    const hint = widget
      ? "Train an adapter, or drop its file on the canvas."
      : "Another node chooses the adapter.";
    const parts = !answer ? [hint] : answer.error ? missing(use) : found(use);
    card.replaceChildren(...parts.filter(Boolean));
  };

  const chooser = node.widgets.find(({ name }) => name === "adapter_name");
  const { callback } = chooser;
  chooser.callback = function (...given) {
    callback?.apply(this, given);
    node.showUsage([]);
    lookUp(false);
  };
  setTimeout(() => lookUp(false)); // once it is in a graph
}
