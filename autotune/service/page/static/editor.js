// Writes a job, a sweep or a schedule. The form and the YAML box show the same text, and the text is what is sent.

import { attempt, get, poll, post, Refused } from "./api.js";
import { button, make, problemLine, setTitle } from "./dom.js";
import { firstDraft, fromValues, isJson, keepDraft, withKey } from "./draft.js";
import { makeEstimateBox } from "./estimate.js";
import { makeForm } from "./form.js";
import { makeTextBox } from "./text-box.js";

const PAUSE_MS = 400; // in typing, after which the text is read
const BAD_INPUT = [403, 422];
const SUBMIT_LABELS = { job: "Submit the job", sweep: "Submit the sweep", schedule: "Create the schedule" };

export function showEditor(root, signal, startKind) {
  const problem = problemLine();
  root.append(problem);
  poll(signal, problem, async () => {
    root.append(new Editor(await get("form", signal), startKind, signal).element);
    return true;
  });
}

class Editor {
  #lastRead = { text: null, values: {} };
  #pause = null;
  #hasMistakes = false;
  #refusedAs = ""; // the kind, unless the text's own keys decided it
  #isSubmitting = false;

  constructor(description, startKind, signal) {
    this.startKind = startKind;
    this.signal = signal;
    this.title = make("h1");
    this.problem = problemLine();
    this.form = makeForm(description, (key, value) => this.#setKey(key, value));
    this.box = makeTextBox(() => this.#edited());
    this.estimateBox = makeEstimateBox();
    this.submit = button("", () => this.#submit(), "primary");
    this.runOnce = button("Run it once, now", () => this.#submit("sweep"));
    this.estimate = button("Estimate: does it fit?", () => this.#estimate());
    this.element = make("div",
      this.title,
      make("div", { className: "editor" },
        this.form.element,
        make("div",
          this.box.element,
          make("div", { className: "actions" }, this.submit, this.runOnce, this.estimate),
          this.box.mistakes,
          this.problem,
          this.estimateBox.element)));
    this.box.text = firstDraft(startKind, description.models);
    this.#show({ kind: startKind, values: {} });
    this.#read();
  }

  #show(draft) {
    this.form.show(draft);
    this.title.textContent = `New ${draft.kind}`;
    setTitle(this.title.textContent);
    this.submit.textContent = SUBMIT_LABELS[draft.kind];
    this.runOnce.hidden = draft.kind !== "schedule";
    this.estimate.hidden = draft.kind !== "job";
  }

  #setKey(key, value) {
    let text = this.box.text;
    if (isJson(text)) {
      if (text !== this.#lastRead.text) {
        this.problem.textContent = "The form cannot change this JSON, since it could not be read. Mend it first.";
        return;
      }
      text = fromValues(this.#lastRead.values);
    }
    this.problem.textContent = "";
    this.box.text = withKey(text, key, value);
    this.#edited();
  }

  #edited() {
    keepDraft(this.startKind, this.box.text);
    this.estimateBox.compareWith(this.box.text);
    clearTimeout(this.#pause);
    this.#pause = setTimeout(() => this.#read(), PAUSE_MS);
  }

  /** Brings the form up to date with the text, and any mistakes that are shown. */
  async #read() {
    const text = this.box.text;
    const unseen = make("p"); // half a line is no mistake while it is being typed
    await attempt(this.signal, unseen, async () => {
      const draft = await post("drafts/values", this.signal, text);
      this.#lastRead = { text, values: draft.values };
      if (text === this.box.text) this.#show(draft);
    });
    if (this.#hasMistakes) await attempt(this.signal, unseen, () => this.#showMistakes(text, this.#refusedAs));
  }

  /** Tells whether there are any. With an empty `kind`, the text's keys say what it is. */
  async #showMistakes(text, kind) {
    const mistakes = await post(kind ? `drafts/mistakes?kind=${kind}` : "drafts/mistakes", this.signal, text);
    const isCurrent = text === this.box.text;
    this.#refusedAs = kind;
    this.#hasMistakes = mistakes.length > 0 || !isCurrent; // an edit that came meanwhile is checked in its turn
    if (isCurrent) {
      this.form.mark(mistakes);
      this.box.mark(mistakes);
    }
    return mistakes.length > 0;
  }

  /** Runs `send` on the text. If the service refuses it for its first mistake, all of them are shown. */
  #sending(kind, send) {
    const text = this.box.text;
    return attempt(this.signal, this.problem, async () => {
      try {
        await send(text);
      } catch (error) {
        const isBadInput = error instanceof Refused && BAD_INPUT.includes(error.status);
        if (!isBadInput || !(await this.#showMistakes(text, kind))) throw error;
      }
    });
  }

  async #submit(chosenKind = "") {
    if (this.#isSubmitting) return;
    this.#isSubmitting = true;
    await this.#sending(chosenKind, async (text) => {
      // The text itself decides, so that one with a cron becomes a schedule however quickly it was submitted.
      const kind = chosenKind || (await post("drafts/values", this.signal, text)).kind;
      const accepted = await post(`${kind}s`, this.signal, text);
      location.hash = `#/${kind}s/${accepted.id}`;
    });
    this.#isSubmitting = false;
  }

  #estimate() {
    return this.#sending("estimate", async (text) => {
      const accepted = await post("estimates", this.signal, text);
      await this.estimateBox.follow(accepted.id, text, this.signal);
    });
  }
}
