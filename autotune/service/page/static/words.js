// Writes figures and statuses for people.

import { make } from "./dom.js";

const STATUS_WORDS = {
  ok: "Done",
  nothing_fits: "Nothing fits",
  failed: "Failed",
  cancelled: "Cancelled",
  interrupted: "Stopped",
  stopping: "Stopping",
  running: "Running",
  queued: "Queued",
  waiting: "Waiting",
};
const MOMENT = { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" };

export const number = (value) => Math.round(value).toLocaleString("en");
export const speed = (value) => (value ? `${number(value)} tokens/s` : "");
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const moment = (unixTime) => new Date(unixTime * 1000).toLocaleString([], MOMENT);
export const day = (unixTime) => new Date(unixTime * 1000).toLocaleDateString([], { day: "numeric", month: "short" });

export function duration(seconds) {
  if (seconds < 60) return `${Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.round(hours / 24)} days`;
  return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
}

export const badge = (status) => make("span", { className: `badge ${status}` }, STATUS_WORDS[status] ?? status);

/** A cancelled task still holds the GPUs until it has saved its best so far. */
export const statusOf = (task) => (task.status === "cancelled" && !task.ended_at ? "stopping" : task.status);

export const placeInQueue = (place) => (place === 1 ? "Next in the queue" : `Place ${place} in the queue`);
