// One job, one sweep, or one job of a sweep.

import { answerBox } from "./answer.js";
import { attempt, get, getFile, poll, post } from "./api.js";
import { button, draw, link, make, problemLine, quiet, saveAs, setTitle } from "./dom.js";
import { submittedSection } from "./submitted.js";
import { sweepsJobs, trialTables } from "./task-tables.js";
import { badge, count, duration, moment, placeInQueue, speed, statusOf } from "./words.js";

const PHASES = {
  preparing: "Preparing",
  searching: "Searching",
  confirming: "Confirming the answer",
};

/** `path` is the task's route, and also its address on this page. */
export function showTask(root, signal, path) {
  const [heading, standing, actions, answer, tables] = ["heading", "standing", "actions", "answer", "tables"]
    .map((id) => make("div", { id }));
  const [problem, refusal] = [problemLine(), problemLine()];
  const sweepPath = /^(sweeps\/\w+)\/jobs\//.exec(path)?.[1];
  root.append(problem, heading, standing, actions, refusal, answer, tables);
  if (!sweepPath) root.append(submittedSection(path, path.startsWith("jobs") ? "job" : "sweep", signal));
  const act = (action) => () => attempt(signal, refusal, action);

  poll(signal, problem, async () => {
    const task = await get(path, signal);
    const status = statusOf(task);
    setTitle(task.name);
    draw(heading, [status, task.started_at, task.ended_at], () => headingOf(task, sweepPath));
    const lines = standingOf(task);
    draw(standing, lines, () => lines.map((line) => make("p", line)));
    draw(actions, [status, task.report_link, task.has_ds_config], () => buttons(task, path, sweepPath, signal, act));
    draw(answer, task.answer, () => task.answer && answerBox(task.answer, task.status));
    draw(tables, [task.latest, task.jobs, task.running_job, status], () =>
      task.kind === "sweep" ? sweepsJobs(task, path) : trialTables(task));
    return Boolean(task.ended_at);
  });
}

function headingOf(task, sweepPath) {
  const title = make("h1", task.name, " ", badge(statusOf(task)));
  if (sweepPath) return [title, make("p", link(`#/${sweepPath}`, "Back to its sweep"))];
  const times = [`${task.kind} ${task.id}`, `submitted ${moment(task.created_at)}`];
  if (task.started_at && task.ended_at) times.push(`took ${duration(task.ended_at - task.started_at)}`);
  const schedule = task.schedule && make("p", link(`#/schedules/${task.schedule}`, "Started by a schedule"));
  return [title, quiet(times.join(", ")), schedule];
}

function standingOf(task) {
  const lines = [];
  if (task.place) lines.push(`${placeInQueue(task.place)}.`);
  if (task.status === "running") lines.push(`${phaseOf(task)} ${timeLeft(task)}`, task.activity);
  if (task.waits_for_an_estimate) lines.push("Its next trial waits for an estimate, which needs the same CPU cores.");
  if (task.status === "running" && task.best_tokens_per_s) {
    lines.push(`${count(task.trials, "trial")} so far. The fastest, not yet confirmed: ${speed(task.best_tokens_per_s)}.`);
  }
  const isSaidElsewhere = task.answer?.tokens_per_s && task.status === "ok";
  if (task.reason && !isSaidElsewhere && !task.notes.join(" ").includes(task.reason)) {
    lines.push(`Why it ended: ${task.reason}`);
  }
  return [...lines, ...task.notes].filter(Boolean);
}

function phaseOf(task) {
  const phase = PHASES[task.phase] ?? PHASES.preparing;
  return task.running_job ? `${phase}, for the job ${task.running_job}.` : `${phase}.`;
}

function timeLeft(task) {
  if (task.seconds_left === null) return "The time left is not known yet.";
  if (task.seconds_left === 0) return "It is nearly done.";
  return `${task.kind === "sweep" ? "At most" : "About"} ${duration(task.seconds_left)} left.`;
}

function buttons(task, path, sweepPath, signal, act) {
  const isOpen = task.status === "queued" || task.status === "running";
  const download = act(async () => saveAs("ds_config.json", await getFile(`${path}/ds_config`, signal)));
  const cancel = act(async () => {
    const kept = task.status === "running" ? "What it has measured is kept, but it cannot go on." : "It will not run.";
    if (confirm(`Cancel ${task.name}? ${kept}`)) await post(`${path}/cancel`, signal);
  });
  return make("div", { className: "actions" },
    task.has_ds_config && button("Download ds_config.json", download, "primary"),
    task.report_link && make("a", { href: task.report_link, target: "_blank", className: "button" }, "Open the report"),
    isOpen && !sweepPath && button(`Cancel this ${task.kind}`, cancel, "danger"));
}
