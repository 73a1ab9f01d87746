// Asks whether a job fits, and shows the answer when it comes.

import { answerBox } from "./answer.js";
import { get, poll } from "./api.js";
import { draw, make, problemLine, quiet } from "./dom.js";

const WHILE_OPEN = {
  waiting: "The estimate starts as soon as a CPU core is free of timed trials and of other estimates.",
  running: "Estimating. This takes from a few seconds to two minutes.",
};

export function makeEstimateBox() {
  const [problem, outdated, body] = [problemLine(), quiet("The job has been edited since this estimate."), make("div")];
  const element = make("section", { id: "estimate", ariaLive: "polite", hidden: true }, problem, outdated, body);
  let estimatedText = null;

  return {
    element,

    /** Follows an estimate of `text` to its end. */
    async follow(id, text, signal) {
      estimatedText = text;
      element.hidden = false;
      outdated.hidden = true;
      body.hidden = false;
      await poll(signal, problem, async () => {
        const estimate = await get(`estimates/${id}`, signal);
        draw(body, estimate, () => describe(estimate));
        return !(estimate.status in WHILE_OPEN);
      });
      body.hidden = Boolean(problem.textContent); // as after a restart, which forgets the estimate
    },

    compareWith(text) {
      outdated.hidden = text === estimatedText;
    },
  };
}

function describe({ status, answer, fits, reason }) {
  if (status in WHILE_OPEN) return make("p", WHILE_OPEN[status]);
  if (!answer) return make("p", { className: "problem" }, `There is no estimate. ${reason}`);
  const hints = {
    true: "This is one config. Submit the job to search for the fastest that fits.",
    false: "This is one config. A submitted job searches others too, and one of them may fit.",
  };
  return [answerBox(answer, { true: "ok", false: "nothing_fits" }[fits]), quiet(hints[fits])];
}
