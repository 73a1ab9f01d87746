// One schedule, with each job's speed over its nights.

import { attempt, get, poll, remove } from "./api.js";
import { speedChart } from "./chart.js";
import { button, draw, link, make, problemLine, quiet, setTitle, table } from "./dom.js";
import { submittedSection } from "./submitted.js";
import { badge, count, day, moment, speed } from "./words.js";

export const cronOf = (schedule) => [make("code", schedule.cron), ` in ${schedule.timezone ?? "the service's time zone"}`];

export const nextRunOf = (schedule) => [
  `${moment(schedule.next_start)}, until ${moment(schedule.next_end)}`,
  schedule.last_missed && quiet(`The start of ${moment(schedule.last_missed)} was missed.`),
];

/** Tells whether the schedule was removed. */
export async function removeIfConfirmed(schedule, signal) {
  if (!confirm(`Remove the schedule ${schedule.name}? Its past runs stay in the list of jobs.`)) return false;
  await remove(`schedules/${schedule.id}`, signal);
  return true;
}

export function showSchedule(root, signal, id) {
  const [problem, refusal, heading, nights] = [problemLine(), problemLine(), make("div"), make("div", { id: "nights" })];
  root.append(problem, heading, refusal, nights, submittedSection(`schedules/${id}`, "schedule", signal));
  poll(signal, problem, async () => {
    const schedule = await get(`schedules/${id}`, signal);
    const removeAndLeave = async () => {
      if (await removeIfConfirmed(schedule, signal)) location.hash = "#/schedules";
    };
    setTitle(schedule.name);
    draw(heading, [schedule.next_start, schedule.last_missed], () => [
      make("h1", schedule.name),
      make("p", "It repeats by ", cronOf(schedule), "."),
      make("div", "Its next start, in your time, is ", nextRunOf(schedule)),
      make("div", { className: "actions" }, button("Remove", () => attempt(signal, refusal, removeAndLeave), "danger")),
    ]);
    draw(nights, schedule.nights, () => Object.entries(schedule.nights).map(jobSection));
  });
}

function jobSection([name, nights]) {
  const title = make("h2", `Speed of ${name}`);
  if (!nights.length) return [title, quiet("It has not run yet.")];
  const address = (night) => `#/sweeps/${night.sweep}`;
  const drop = (night) => make("li", link(address(night), day(night.started_at)), `: ${changeOf(night)}`);
  const row = (night) => [
    link(address(night), moment(night.started_at)),
    speed(night.tokens_per_s) || badge(night.status),
    night.speed_ratio && changeOf(night),
  ];
  const newestFirst = nights.toReversed();
  return make("section",
    title,
    speedChart(nights),
    make("ul", { className: "drops" }, newestFirst.filter((night) => night.is_drop).map(drop)),
    make("details",
      make("summary", `Show ${count(nights.length, "run")}`),
      table(["Run", "Speed", "Against the run before"], newestFirst.map(row))));
}

function changeOf(night) {
  const percent = Math.round(Math.abs(night.speed_ratio - 1) * 100);
  const change = percent ? `${percent}% ${night.speed_ratio < 1 ? "slower" : "faster"}.` : "The same speed.";
  const versions = Object.entries(night.versions_changed)
    .map(([name, [before, now]]) => `${name} ${before ?? "none"} → ${now ?? "none"}`);
  return `${change} ${versions.length ? `Changed: ${versions.join(", ")}.` : "No version changed."}`;
}
