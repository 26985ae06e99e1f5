/** A small line chart. It is SVG, so that it stays sharp at any zoom with no redrawing. */
import { element } from "./dom.js";

function drawn(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** Points are [step, value]. `points` sets the scale, and `faint` may run off it. */
export function chart(title, kind, points, faint = []) {
  const values = points.map(([, value]) => value);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const spare = (most - least) * (faint.length ? 0.5 : 0.1) || most * 0.01 || 1;
  const [low, high, last] = [Math.max(least - spare, 0), most + spare, points.at(-1)?.[0]];
  const place = ([step, value]) => [step / (last || 1), (high - value) / (high - low)];
  const line = (style, own) => drawn("polyline", { class: style, points: own.map(place).join(" ") });
  const plot = drawn("svg", { viewBox: "-0.02 0 1.04 1", preserveAspectRatio: "none" });
  const latest = points.slice(-1);
  plot.append(line("sba-faint", faint), line("sba-curve", points));
  plot.append(line("sba-dot", [...latest, ...latest]));

  const axis = (style, ...ends) =>
    element(`div.${style}`, {}, ...ends.map((end) => points.length && element("span", {}, end)));
  return element(
    `div.sba-chart sba-${kind}`,
    {},
    element("div.sba-between", {}, title, element("b", {}, values.at(-1)?.toPrecision(3))),
    axis("sba-values", high.toPrecision(3), low.toPrecision(3)),
    element("div.sba-plot", {}, plot),
    axis("sba-steps", "0", last?.toLocaleString()),
  );
}
