// The list of schedules.

import { attempt, get, poll } from "./api.js";
import { button, draw, link, make, problemLine, quiet, setTitle, table } from "./dom.js";
import { cronOf, nextRunOf, removeIfConfirmed } from "./schedule.js";

export function showSchedules(root, signal) {
  const [problem, refusal, list] = [problemLine(), problemLine(), make("div", { id: "schedules" })];
  setTitle("Schedules");
  root.append(
    make("div", { className: "heading" }, make("h1", "Schedules"), link("#/new/schedule", "New schedule", "button primary")),
    problem,
    refusal,
    list);

  const row = (schedule) => [
    link(`#/schedules/${schedule.id}`, schedule.name),
    cronOf(schedule),
    nextRunOf(schedule),
    button("Remove", () => attempt(signal, refusal, () => removeIfConfirmed(schedule, signal)), "danger"),
  ];
  poll(signal, problem, async () => {
    const schedules = await get("schedules", signal);
    draw(list, schedules, () =>
      schedules.length
        ? table(["Schedule", "Repeats", "Next start, in your time", ""], schedules.map(row))
        : quiet("There is no schedule yet. A schedule repeats a sweep, every night for example, and shows when it gets slower."));
  });
}
