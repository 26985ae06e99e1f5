/** Finding our nodes in the open workflow, through its subgraphs. */
import { app } from "../../scripts/app.js";

/** Each use of a node of `type`: a node in a subgraph has one for each instance of the subgraph. */
export function* placesOf(type, graph = app.rootGraph, hosts = []) {
  for (const node of graph.nodes) {
    const path = [...hosts, node];
    if (node.isSubgraphNode()) yield* placesOf(type, node.subgraph, path);
    if (node.type !== type) continue;
    const id = path.map((each) => each.id).join(":"); // as the server knows it
    const active = path.every((each) => each.mode === LiteGraph.ALWAYS);
    yield { node, hosts, id, active };
  }
}

/** The widget that gives an input its value, or nothing if a node computes the value. */
export function widgetFor({ node, hosts }, name) {
  let input = node.inputs.find((each) => each.name === name);
  if (!input) return node.widgets.find((widget) => widget.name === name);
  const seen = new Set(); // a workflow may hold a loop
  while (input.link != null && !seen.has(input)) {
    seen.add(input);
    const link = node.graph.getLink(input.link);
    if (link?.originIsIoNode) {
      [node, hosts] = [hosts.at(-1), hosts.slice(0, -1)];
      input = node?.inputs[link.origin_slot];
    } else {
      node = node.graph.getNodeById(link?.origin_id);
      if (node?.type === "PrimitiveNode") return node.widgets?.[0];
      input = node?.type === "Reroute" && node.inputs[0];
    }
    if (!input) return;
  }
  return node.getWidgetFromSlot(input);
}

export function setValue(widget, value) {
  widget.value = value;
  widget.callback?.(value);
  app.canvas.setDirty(true);
}

/** Make `change` part of the user's last step. As a step of its own, undoing it would redo it. */
export function outsideUndo(change) {
  const tracker = app.extensionManager.workflow.activeWorkflow?.changeTracker;
  if (!tracker) return change();
  tracker.captureCanvasState();
  const [state, redo] = [tracker.activeState, [...tracker.redoQueue]];
  change();
  tracker.captureCanvasState();
  if (tracker.activeState === state) return;
  tracker.undoQueue.pop();
  tracker.redoQueue.push(...redo);
}
