// The buttons that act on one sandbox. Each says what it will do, and asks first.

import { call, may, stream } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural, size } from "../lib/text.js";
import { confirmAction } from "./dialog.js";
import { icon } from "./icons.js";

/** @typedef {import("./sandboxes.js").Sandbox} Sandbox */

const nameOf = (box) => box.name ?? box.id;
const warden = (box, method, request) => call(`WardenService/${method}`, request, { sandbox: box.id });
const still = (restrictions) => (restrictions ? `. It is still ${restrictions.join(", ")}` : "");

/** @param {Sandbox} box */
export function steering(box) {
  if (!may("operator")) return null;
  const has = (word) => box.restrictions?.includes(word), away = box.state == "unreachable";
  const button = (selector, symbol, name, action, possible = true) => h(selector, {
    "aria-disabled": away || !possible, title: away && "The hub cannot reach its warden", onclick: () => !away && possible && action(box),
  }, icon(symbol), name);
  return [
    h("button", { onclick: () => evidence(box) }, icon("download"), "Evidence"),
    !box.ended && [
      button("button", "isolate", "Isolate", isolate), // also if it is already, since the hub's policy or its grace may let go by itself
      button("button", "freeze", "Freeze", freeze, !has("frozen")),
      button("button", "release", "Release", release, Boolean(box.restrictions)),
      button("button.bad", "stop", "Stop", stop),
    ],
  ];
}

function isolate(box) {
  confirmAction({
    title: `Isolate ${nameOf(box)}?`, verb: "Isolate", grave: true,
    body: h("p", "Its whole network is closed, with all that is open. Its processes run on. Release undoes this."),
    run: async () => `Isolated ${nameOf(box)}, and closed ${plural((await warden(box, "Isolate")).change?.closed, "connection")}`,
  });
}

function freeze(box) {
  confirmAction({
    title: `Freeze ${nameOf(box)}?`, verb: "Freeze", grave: true,
    body: [
      h("p", "Its network is closed, every process is halted, and its memory and files are stored as evidence."),
      h("p", "A detached sandbox waits so until it is released. ", !box.hosted && h("b", "One that runs in the foreground then ends.")),
    ],
    run: () => warden(box, "Isolate", { freeze: true }).then(() => `Froze ${nameOf(box)}`),
  });
}

function release(box) {
  const responses = box.restrictions.filter((word) => word != "sensitive" && word != "paused");
  confirmAction({
    title: `Release ${nameOf(box)}?`, verb: "Release",
    body: [
      h("p", `It is ${box.restrictions.join(", ")}. It will run, and reach all that its policy allows. Blocks for the whole fleet stay.`),
      box.restrictions.includes("sensitive") && h("label.check", h("input", { type: "checkbox", name: "sensitive" }), "Also lift the mark of a sensitive file, though it may send out what it has read"),
    ],
    async run({ sensitive }) {
      const steps = [
        responses.length && ["Release"], sensitive && ["Release", { sensitive: true }],
        ["paused", "frozen"].some((word) => box.restrictions.includes(word)) && ["Resume"], // a freeze can hide a pause
      ].filter(Boolean);
      if (!steps.length) throw new Error("only the mark of a sensitive file restricts it, and that was not chosen");
      let answer;
      for (const step of steps) answer = await warden(box, ...step);
      return `Released ${nameOf(box)}${still(answer.restrictions)}`;
    },
  });
}

function stop(box) {
  confirmAction({
    title: `Stop ${nameOf(box)}?`, verb: "Stop", grave: true,
    body: h("p", "Its processes get five seconds to end, or none if they are halted. What is only in its memory is lost, so take evidence first. This cannot be undone."),
    run: () => warden(box, "Stop", { grace: "5s" }).then(() => `Told ${nameOf(box)} to stop`),
  });
}

function evidence(box) {
  const live = !box.ended && box.state != "unreachable";
  confirmAction({
    title: `Download the evidence of ${nameOf(box)}?`, verb: "Download",
    body: [
      h("p", "The bundle is one signed file, which ", h("code", "zariba verify"), " checks. It can hold the sandbox's memory, files and decrypted traffic, so keep it safe."),
      live && [h("p", "The sandbox is halted while the bundle is made."), h("label.check", h("input", { type: "checkbox", name: "hold" }), "Leave it paused and isolated afterwards")],
    ],
    async run({ hold }) {
      const parts = [];
      let summary;
      for await (const { part } of stream("CaseService/DownloadEvidence", { sandbox: box.id, resume: !hold })) {
        // The browser moves blobs to the disk when they grow large.
        if (part.data) parts.push(new Blob([Uint8Array.from(atob(part.data), (c) => c.charCodeAt(0))]));
        summary = part.summary;
      }
      if (!summary) throw new Error("the bundle was cut short, and is not saved");
      const file = new Blob(parts, { type: "application/x-tar" }), name = `zariba-${box.id}.tar`;
      save(file, name);
      const lacks = [summary.failure, ...(summary.missing ?? []).map(({ part, why }) => `${part} (${why})`)].filter(Boolean);
      const message = `Downloaded ${name}, ${size(file.size)}${summary.fromHub ? ", from the hub's copy of the log" : ""}${still(summary.restrictions)}`;
      return lacks.length ? { warning: `${message}. It lacks: ${lacks.slice(0, 5).join("; ")}${lacks.length > 5 ? "; and more, which its manifest lists" : ""}` } : message;
    },
  });
}

/** @param {Blob} file @param {string} name */
function save(file, name) {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
