// Shows the view that the address names, or asks for the token first.

import { forgetToken, hasToken, keepToken, whenTokenIsRefused } from "./api.js";
import { link, make, setTitle } from "./dom.js";
import { showEditor } from "./editor.js";
import { showSchedule } from "./schedule.js";
import { showSchedules } from "./schedule-list.js";
import { showTask } from "./task.js";
import { showTasks } from "./task-list.js";

const VIEWS = [
  [/^(?:#\/?)?$|^#\/page\/(\d+)$/, showTasks],
  [/^#\/new\/(job|sweep|schedule)$/, showEditor],
  [/^#\/(jobs\/\w+|sweeps\/\w+(?:\/jobs\/[^/]+)?)$/, showTask],
  [/^#\/schedules$/, showSchedules],
  [/^#\/schedules\/(\w+)$/, showSchedule],
];

let leaving = new AbortController();

// Each view gets an element and a signal of its own, so an answer that comes late can never land in another view.
function open(view, argument) {
  leaving.abort();
  leaving = new AbortController();
  const root = make("div");
  document.querySelector("main").replaceChildren(root);
  document.getElementById("sign-out").hidden = !hasToken();
  scrollTo(0, 0);
  view(root, leaving.signal, argument);
}

function showAddress() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    keepToken(token);
    history.replaceState(null, "", "#/");
  }
  if (!hasToken()) return open(showSignIn);
  for (const [pattern, view] of VIEWS) {
    const found = pattern.exec(location.hash);
    if (found) return open(view, found[1]);
  }
  open(showNothing);
}

function showSignIn(root, _signal, problem = "") {
  setTitle("Sign in");
  const token = make("input", { id: "token", type: "password", autocomplete: "off", required: true });
  const form = make("form", { className: "reading" },
    make("h1", "Sign in"),
    make("p", "The service printed its token when it started. It is also in the file token in the service's folder."),
    make("label", { htmlFor: "token" }, "Token"),
    token,
    make("p", { role: "alert", className: "problem" }, problem),
    make("button", { className: "primary" }, "Sign in"));
  form.onsubmit = (event) => {
    event.preventDefault();
    keepToken(token.value);
    showAddress();
  };
  root.append(form);
  token.focus();
}

function showNothing(root) {
  setTitle("Not found");
  root.append(make("h1", "There is no such page"), link("#/", "Go to the jobs"));
}

whenTokenIsRefused(() => {
  forgetToken();
  open(showSignIn, "That token is wrong. Check that you copied all of it, and from this service.");
});
document.getElementById("sign-out").onclick = () => {
  forgetToken();
  showAddress();
};
addEventListener("hashchange", showAddress);
showAddress();
