// The YAML box, with line numbers and the list of mistakes.

import { button, make } from "./dom.js";

const MIN_ROWS = 10;

export function makeTextBox(onInput) {
  const area = make("textarea", { id: "text", wrap: "off", spellcheck: false, autocapitalize: "off" });
  const numbers = make("div", { className: "line-numbers", ariaHidden: true });
  const list = make("ul", { id: "mistakes", role: "alert" });
  let wrongLines = new Set();

  function drawNumbers() {
    const lines = area.value.split("\n");
    area.rows = Math.max(MIN_ROWS, lines.length + 1); // it never scrolls down, so the numbers stay beside their lines
    const numberOf = (_, index) => make("div", { className: wrongLines.has(index + 1) ? "wrong" : "" }, `${index + 1}`);
    numbers.replaceChildren(...lines.map(numberOf));
  }

  function select(line) {
    const lines = area.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
    area.focus();
    area.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
  }

  area.oninput = () => {
    drawNumbers();
    onInput();
  };
  return {
    element: make("div",
      make("label", { htmlFor: "text" }, "The same as YAML (or paste JSON)"),
      make("div", { className: "text-box" }, numbers, area)),
    mistakes: list,

    get text() {
      return area.value;
    },

    set text(text) {
      area.value = text;
      drawNumbers();
    },

    mark(mistakes) {
      wrongLines = new Set(mistakes.map((mistake) => mistake.line));
      const item = ({ line, message }) => make("li", line && [button(`Line ${line}`, () => select(line), "plain"), " "], message);
      list.replaceChildren(...mistakes.map(item));
      drawNumbers();
    },
  };
}
