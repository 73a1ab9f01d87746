// The list of jobs and sweeps.

import { get, poll } from "./api.js";
import { draw, link, make, problemLine, quiet, setTitle, table } from "./dom.js";
import { badge, moment, placeInQueue, speed, statusOf } from "./words.js";

const PAGE_SIZE = 20;

export function showTasks(root, signal, pageText = "1") {
  const page = Math.max(1, Number(pageText));
  const [problem, list] = [problemLine(), make("div", { id: "tasks" })];
  setTitle("Jobs");
  root.append(
    make("div", { className: "heading" },
      make("h1", "Jobs"),
      make("div", { className: "actions" },
        link("#/new/job", "New job", "button primary"),
        link("#/new/sweep", "New sweep", "button"))),
    problem,
    list);
  poll(signal, problem, async () => {
    const found = await get(`tasks?limit=${PAGE_SIZE}&offset=${(page - 1) * PAGE_SIZE}`, signal);
    draw(list, found, () => (found.total ? [taskTable(found.tasks), pager(page, found.total)] : nothingYet()));
  });
}

const nothingYet = () => quiet("Nothing has been submitted yet. Start with a new job.");
const taskTable = (tasks) => table(["Job", "Status", "Answer", "Submitted"], tasks.map(row));

function row(task) {
  const kind = task.schedule ? "scheduled sweep" : task.kind;
  return [
    [
      link(`#/${task.kind}s/${task.id}`, task.name),
      make("span", { className: "quiet" }, ` ${kind} ${task.id.slice(0, 6)}`),
      quiet(task.description),
    ],
    [badge(statusOf(task)), task.place && quiet(placeInQueue(task.place))],
    speed(task.best_tokens_per_s),
    moment(task.created_at),
  ];
}

function pager(page, total) {
  const pages = Math.ceil(total / PAGE_SIZE);
  if (pages === 1 && page === 1) return null;
  return make("nav", { className: "actions", ariaLabel: "Pages" },
    page > 1 && link(`#/page/${Math.min(page - 1, pages)}`, "Newer", "button"),
    make("span", `Page ${page} of ${pages}`),
    page < pages && link(`#/page/${page + 1}`, "Older", "button"));
}
