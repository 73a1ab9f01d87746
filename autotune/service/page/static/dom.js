// Builds elements. Users' text only ever becomes text nodes, and never markup.

/** Makes an element. A plain object before the children holds its properties. Empty children are left out. */
export function make(tag, ...children) {
  const element = document.createElement(tag);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);

export const link = (href, text, className = "") => make("a", { href, className }, text);
export const quiet = (text) => text && make("p", { className: "quiet" }, text);
export const problemLine = () => make("p", { role: "alert", className: "problem" });
export const setTitle = (text) => (document.title = `${text} · deepspeed-autotune`);

/** Makes a button that takes no second click until its action has ended. */
export function button(label, action, className = "") {
  const element = make("button", { type: "button", className }, label);
  element.onclick = async (event) => {
    if (event.detail > 1) return; // the second half of a double click, whose first may have been on another view
    element.disabled = true;
    try {
      await action();
    } finally {
      element.disabled = false;
    }
  };
  return element;
}

/** Makes a table. On a phone each row becomes a block, in which each cell has its heading beside it. */
export function table(headings, rows) {
  const cell = (content, column) => {
    const element = make("td", present([content]).length > 0 && make("div", content));
    element.dataset.heading = headings[column];
    return element;
  };
  return make("table",
    make("thead", make("tr", headings.map((heading) => make("th", { scope: "col" }, heading)))),
    make("tbody", rows.map((cells) => make("tr", cells.map(cell)))));
}

const drawnFrom = new WeakMap();

/** Fills an element, unless `data` is as it was. Redrawing would swallow a click, and clear a selection. */
export function draw(element, data, build) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(element) === text) return;
  drawnFrom.set(element, text);
  element.replaceChildren(...present([build()]));
}

export function saveAs(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  make("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
