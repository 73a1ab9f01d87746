// A job's trials, and a sweep's jobs.

import { link, make, quiet, table } from "./dom.js";
import { badge, count, speed } from "./words.js";

const GROUPS = [
  ["Trials that confirm the answer", ["confirm", "check"]],
  ["Trials of the search", ["search", "repeat"]],
];

export function trialTables(job) {
  const newestFirst = job.latest.toReversed();
  const row = (trial) => [`${trial.number}`, trial.outcome, [trial.config, otherKnobs(trial, job.latest)], trial.text];
  const groups = GROUPS.map(([title, purposes]) => {
    const trials = newestFirst.filter((trial) => purposes.includes(trial.purpose));
    const rows = trials.map(row);
    return rows.length > 0 && [make("h2", title), table(["Trial", "Outcome", "Config", "Measured"], rows)];
  });
  const isCut = job.trials > job.latest.length;
  return [groups, isCut && quiet(`These are the latest ${job.latest.length} of ${count(job.trials, "trial")}.`)];
}

/** Gives the further knobs in which this trial differs from another, without which many rows would look the same. */
function otherKnobs(trial, trials) {
  const varies = ([name, value]) => trials.some((other) => name in other.knobs && other.knobs[name] !== value);
  const settings = Object.entries(trial.knobs).filter(varies).map(([name, value]) => `${name}=${value}`);
  return quiet(settings.filter((setting) => !trial.config.includes(setting)).join(" "));
}

export function sweepsJobs(sweep, path) {
  if (!sweep.jobs.length) return null;
  const rows = sweep.jobs.map((job) => {
    const isRunning = job.name === sweep.running_job;
    const idle = job.status === "waiting" && sweep.ended_at ? "cancelled" : job.status;
    return [
      link(`#/${path}/jobs/${encodeURIComponent(job.name)}`, job.name),
      badge(isRunning ? "running" : idle),
      job.launches && `${job.launches}`,
      !isRunning && answerOf(job),
    ];
  });
  return [make("h2", "Its jobs"), table(["Job", "Status", "Trials", "Answer"], rows)];
}

function answerOf(job) {
  if (!job.tokens_per_s) return job.shortfall ?? job.reason;
  const gain = job.speed_up ? `, ${job.speed_up.ratio.toFixed(2)}x its baseline` : "";
  return `${speed(job.tokens_per_s)}${gain}${job.confirmed ? "" : " (not confirmed)"}`;
}
