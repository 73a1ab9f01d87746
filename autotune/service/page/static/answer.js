// The answer of a run or of an estimate.

import { make } from "./dom.js";

const PARTS_OF_A_PATH = /(?<=\S\/)(?=\S{2})/;

/** Lets a long path wrap between its parts, and not inside one. */
const breakable = (line) => line.split(PARTS_OF_A_PATH).map((part) => [part, make("wbr")]);

export function answerBox(answer, className = "") {
  const section = ({ title, lines }) =>
    make("section", make("h3", title), make("ul", lines.map((line) => make("li", breakable(line)))));
  return make("div", { className: `answer ${className}` }, make("h2", answer.headline), answer.sections.map(section));
}
