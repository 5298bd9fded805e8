// Shows the sign-in form, or loads the console proper, whose files the hub gives only to a session.

import * as session from "./session.js";

const element = (/** @type {string} */ id) => document.getElementById(id);

/** @param {session.Caller} caller */
async function enter(caller) {
  const sheets = ["shell", "parts", "charts", "pages"].map((name) => new Promise((resolve, reject) => {
    const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href: `/console/css/${name}.css` });
    link.onload = resolve;
    link.onerror = () => reject(new Error("the console's files did not load; are cookies blocked?"));
    document.head.append(link);
  }));
  const [app] = await Promise.all([import("../app.js"), ...sheets]);
  element("starting").remove();
  element("sign-in").remove();
  app.start(caller);
}

/** @param {Error} [error] */
function showForm(error) {
  document.title = "Sign in · Zariba";
  element("starting").hidden = true;
  element("sign-in").hidden = false;
  element("ended").hidden = !session.hasEnded();
  element("problem").hidden = !error;
  element("problem").textContent = error ? `Not signed in: ${error instanceof TypeError ? "the hub does not answer" : error.message}.` : "";
  element("token").focus();
  element("token").select();
}

document.documentElement.dataset.theme = localStorage.getItem("zariba.theme") ?? "system";
session.watch(() => location.reload());
document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  session.signIn(element("token").value.trim()).then(enter).catch(showForm);
});
session.current().then((caller) => (caller ? enter(caller) : showForm())).catch(showForm);
