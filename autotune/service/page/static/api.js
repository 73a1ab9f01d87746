// Calls the service, and says so while it cannot be reached.

const POLL_MS = 1000;
const PATIENCE_MS = 10_000; // for a question that the service answers from its own files
const PATIENCE_FOR_A_CHECK_MS = 90_000; // the service may have to ask the Hub
const TOKEN_CHARACTERS = /^[\x20-\x7e]+$/; // a browser refuses to send any other in a header
const TOKEN_KEY = `token of ${location.pathname}`;

/** The service has answered, and says why it will not do this. */
export class Refused extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** No answer came from the service. */
export class Lost extends Error {}

let onRefusedToken = () => {};

export const hasToken = () => Boolean(localStorage.getItem(TOKEN_KEY));
export const keepToken = (token) => localStorage.setItem(TOKEN_KEY, token.trim());
export const forgetToken = () => localStorage.removeItem(TOKEN_KEY);
export const whenTokenIsRefused = (handler) => (onRefusedToken = handler);

export const get = (path, signal) => call(path, signal, {}, PATIENCE_MS);
export const post = (path, signal, body) => call(path, signal, { method: "POST", body }, PATIENCE_FOR_A_CHECK_MS);
export const remove = (path, signal) => call(path, signal, { method: "DELETE" }, PATIENCE_MS);

/** Gives a file's text as it is. Parsing and writing it again would turn 1.0 into 1. */
export const getFile = (path, signal) => call(path, signal, {}, PATIENCE_MS, true);

async function call(path, signal, options, patience, isFile = false) {
  const token = localStorage.getItem(TOKEN_KEY) ?? "";
  const headers = TOKEN_CHARACTERS.test(token) ? { Authorization: `Bearer ${token}` } : {};
  let answer, text;
  try {
    answer = await fetch(path, { ...options, headers, signal: AbortSignal.timeout(patience) });
    text = await answer.text();
  } catch {
    answer = null;
  }
  const isJson = answer?.headers.get("Content-Type") === "application/json";
  const isFromTheService = answer && (answer.ok || isJson); // an error in any other form is a proxy's
  showConnection(isFromTheService);
  signal.throwIfAborted(); // the user has gone on to another view
  if (!isFromTheService) throw new Lost("The service did not answer.");
  if (answer.status === 401) onRefusedToken();
  if (!answer.ok) throw new Refused(String(JSON.parse(text).detail), answer.status);
  return isJson && text && !isFile ? JSON.parse(text) : text;
}

let healthCheck = null;

function showConnection(isUp) {
  document.getElementById("connection").hidden = Boolean(isUp);
  if (isUp) {
    clearInterval(healthCheck);
    healthCheck = null;
  } else {
    // The editor does not poll, and its warning must clear too.
    healthCheck ??= setInterval(() => get("health", new AbortController().signal).catch(() => {}), 2 * POLL_MS);
  }
}

/** Repeats `step` until it returns true or the view is left. A refusal is shown in `problem` while it lasts. */
export async function poll(signal, problem, step) {
  while (!signal.aborted) {
    try {
      const isDone = await step();
      problem.textContent = "";
      if (isDone) return;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof Refused || error instanceof Lost)) throw error;
      if (error.status === 404) {
        problem.textContent = "The service does not have this, or no longer has it.";
        return;
      }
      if (error instanceof Refused) problem.textContent = error.message;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** Runs what a user asked for, and shows in `problem` why it failed. */
export async function attempt(signal, problem, action) {
  problem.textContent = "";
  try {
    await action();
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof Lost) problem.textContent = `${error.message} When it is back, check whether this was done.`;
    else if (error instanceof Refused) problem.textContent = error.message;
    else throw error;
  }
}
