// A bar for each night's speed. The bars start at zero, so that noise looks small.

import { make } from "./dom.js";
import { day, moment, speed } from "./words.js";

export function speedChart(nights) {
  const fastest = Math.max(...nights.map((night) => night.tokens_per_s ?? 0));
  if (!fastest) return make("p", { className: "quiet" }, "No run has an answer yet.");
  const latest = nights.findLast((night) => night.tokens_per_s);
  return make("figure", { className: "chart" },
    make("figcaption", `The latest is ${speed(latest.tokens_per_s)}, and the highest ${speed(fastest)}.`),
    make("div", { className: "bars" }, nights.map((night) => bar(night, fastest))),
    make("div", { className: "axis" },
      make("span", day(nights[0].started_at)),
      nights.length > 1 && make("span", day(nights.at(-1).started_at))));
}

function bar(night, fastest) {
  const label = `${moment(night.started_at)}: ${speed(night.tokens_per_s) || "no answer"}${night.is_drop ? ", a drop" : ""}`;
  const className = night.is_drop ? "drop" : "";
  const element = make("a", { href: `#/sweeps/${night.sweep}`, title: label, ariaLabel: label, className });
  element.style.height = `${(100 * (night.tokens_per_s ?? 0)) / fastest}%`;
  return element;
}
