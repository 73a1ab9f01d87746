// The form, which has a field for each key that the service accepts.

import { button, make } from "./dom.js";

const MAX_MODELS_SHOWN = 8; // the field's own list has all

/** `onChange` is given a key and its new value. */
export function makeForm(description, onChange) {
  const fields = new Map(description.fields.map((field) => [field.key, makeField(field, onChange)]));
  const group = (name) => make("div", { className: "fields" },
    description.fields.filter((field) => field.group === name).map((field) => fields.get(field.key).element));
  const sweepFields = group("sweep");
  const more = make("details", make("summary", "More keys"), group("more"));

  const model = fields.get("model");
  const choose = (name) => button(name, () => onChange("model", (model.input.value = name)), "choice");
  model.element.classList.add("wide");
  model.element.append(make("div", { className: "quiet" },
    description.models.length
      ? ["In the service's files folder: ", description.models.slice(0, MAX_MODELS_SHOWN).map(choose)]
      : "The service's files folder has no model yet."));

  return {
    element: make("div", sweepFields, group("main"), more),

    show({ kind, values }) {
      sweepFields.hidden = kind === "job";
      for (const [key, { input }] of fields) {
        if (input !== document.activeElement) input.value = values[key] ?? "";
      }
    },

    mark(mistakes) {
      for (const [key, { input, problem }] of fields) {
        const own = mistakes.filter((mistake) => mistake.key?.split(".")[0] === key);
        problem.textContent = own.map((mistake) => mistake.message).join("\n");
        input.ariaInvalid = own.length > 0;
        if (own.length && more.contains(input)) more.open = true;
      }
    },
  };
}

function makeField({ key, description, choices }, onChange) {
  const id = `key-${key}`;
  const input = make("input", { id, autocomplete: "off", autocapitalize: "off", spellcheck: false });
  const help = make("p", { id: `${id}-help`, className: "quiet" }, description);
  const problem = make("p", { id: `${id}-problem`, className: "problem" });
  const list = make("datalist", { id: `${id}-choices` }, choices.map((value) => make("option", { value })));
  input.setAttribute("aria-describedby", `${help.id} ${problem.id}`);
  if (choices.length) input.setAttribute("list", list.id);
  input.oninput = () => onChange(key, input.value.trim());
  const element = make("div", make("label", { htmlFor: id }, key), input, list, problem, help);
  return { element, input, problem };
}
