// The text that was submitted, with a way to start again from it.

import { get, poll } from "./api.js";
import { button, make } from "./dom.js";
import { keepDraft } from "./draft.js";

export function submittedSection(path, kind, signal) {
  const section = make("section", { id: "submitted" });
  const unseen = make("p"); // the view's own poll shows any refusal
  poll(signal, unseen, async () => {
    const text = await get(`${path}/submitted`, signal);
    const edit = () => {
      keepDraft(kind, text);
      location.hash = `#/new/${kind}`;
    };
    section.append(make("h2", "What was submitted"), make("pre", text), button("Edit a copy", edit));
    return true;
  });
  return section;
}
