// Writes a new policy, or a new version of one. Nothing is saved before the hub has checked it and its author has seen what it changes.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { dropDraft, keepDraft, readDraft } from "../lib/drafts.js";
import { labelText, parseLabels } from "../lib/query.js";
import { go, link } from "../lib/router.js";
import { decodeBytes, encodeBytes, visible } from "../lib/text.js";
import { confirmAction } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { changes, differences } from "../ui/listing.js";
import { card, empty, errorLines, field, heading, loaded } from "../ui/parts.js";
import { isBaseline, rolledOut } from "../ui/rollout.js";
import { mayChange } from "./policy.js";

/**
 * @typedef {object} Draft
 * @property {string} name
 * @property {number} base the version that it began from, or 0
 * @property {"labels"|"any"|"none"} scope
 * @property {string} labels
 * @property {string} priority
 * @property {string} whenStale
 * @property {{path: string, text: string, bytes?: string}[]} files the policy itself comes first; bytes is the file as it came, until it is edited
 */

const BLANK = { version: {}, source: { policy: encodeBytes("version: 1\nnetwork:\n  allow: []\n") } };

/** @returns {Draft} */
function draftOf({ version: v, source = {} }) {
  const file = (path, bytes = "") => ({ path, bytes, text: decodeBytes(bytes) });
  return {
    name: v.name ?? "", base: v.version ?? 0, labels: labelText(v.selector?.labels), priority: String(v.priority ?? 0), whenStale: v.whenStale ?? "WHEN_STALE_ISOLATE",
    scope: v.selector?.labels || !v.name ? "labels" : v.selector ? "any" : "none",
    files: [file("", source.policy), ...Object.entries(source.files ?? {}).sort().map((entry) => file(...entry))],
  };
}

/** A PutPolicyRequest. @param {Draft} draft */
function requestOf({ name, scope, labels, priority, whenStale, files }) {
  const [policy, ...others] = files.map(({ path, text, bytes }) => [path.trim(), bytes ?? encodeBytes(text)]);
  const twice = others.find(([path], i) => others.findIndex(([other]) => other == path) != i);
  if (twice) throw new Error(`two files are called "${twice[0]}"`);
  const request = { name: name.trim(), source: { policy: policy[1], files: Object.fromEntries(others) }, whenStale };
  if (isBaseline(request.name)) return request;
  const selector = { labels: { labels: parseLabels(labels) }, any: {} }[scope];
  if (scope == "labels" && !Object.keys(selector.labels).length) throw new Error("name at least one label, or choose any sandbox");
  return { ...request, selector, priority: Number(priority) };
}

/** All that a draft says, as texts that can be compared. @param {Draft} draft */
const textsOf = ({ name, scope, labels, priority, whenStale, files }) => new Map([
  ["Settings", `${isBaseline(name.trim()) ? "" : `for: ${{ labels, any: "any sandbox", none: "no sandbox" }[scope]}\npriority: ${priority}\n`}if it cannot apply: ${whenStale == "WHEN_STALE_KEEP" ? "run on" : "isolate"}`],
  ...files.map(({ path, text }, i) => [i ? `File ${path}` : "Policy", text]),
]);

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  const name = page.path[1] ?? "";
  page.title = name ? `Edit ${name}` : "New policy";
  if (!mayChange(name)) return () => [heading(page.title), card({}, empty(`Only ${name == "organisation" ? "the hub's operator" : "an administrator"} can change this.`))];

  /** @type {Draft} */
  let draft = readDraft(name);
  const restored = draft != null;
  let kept = true, verdict;
  const original = page.source(async (signal) => (name ? call("PolicyService/GetPolicy", { name }, { signal }) : BLANK), 0);
  const leave = (to) => (dropDraft(name), go(to));

  function edit(change) {
    change();
    [kept, verdict] = [keepDraft(name, draft), null];
    page.draw();
  }

  async function check(review) {
    const asked = structuredClone(draft);
    try {
      const request = requestOf(asked);
      const { warnings = [], unchanged } = await call("PolicyService/PutPolicy", { ...request, dryRun: true });
      verdict = { tone: warnings.length ? "medium" : "good", text: [unchanged ? "It is valid, and says what the newest version says." : "It is valid.", ...warnings].join("\n") };
      if (review && !unchanged) await save(asked, request, warnings);
    } catch (error) {
      verdict = { tone: "bad", text: error.message };
    }
    page.draw();
  }

  // The changes are those from the newest version, which somebody else may have saved meanwhile.
  async function save(asked, request, warnings) {
    const [newest] = await call("PolicyService/ListPolicyVersions", { name: request.name, limit: 1 }).then(({ versions = [] }) => versions, (error) => (error.code == "not_found" ? [] : Promise.reject(error)));
    const before = newest && !newest.removed ? textsOf(draftOf(await call("PolicyService/GetPolicy", { name: request.name, version: newest.version }))) : new Map();
    const after = textsOf(asked), replaces = newest?.version ?? 0;
    confirmAction({
      title: `Save version ${replaces + 1} of ${request.name}?`, verb: "Save and put in force", wide: true,
      body: [
        replaces != asked.base && h("p.notice.medium", `${newest.author} has saved version ${replaces}, which this draft did not begin from. These changes are from that version.`),
        warnings.map((warning) => h("p.notice.medium", warning)),
        differences([...new Set([...before.keys(), ...after.keys()])].flatMap((part) => changes(part, before.get(part) ?? "", after.get(part) ?? ""))),
        field("Note", h("input", { name: "note", maxlength: 1000 }), "Optional. It goes into the history."),
      ],
      async run({ note }) {
        const answer = await call("PolicyService/PutPolicy", { ...request, note, replaces });
        leave(link(["policies", request.name]));
        return rolledOut(`Version ${answer.version.version} of ${request.name} is saved`, answer);
      },
    });
  }

  const control = (selector, key, props = {}, options = []) => h(selector, {
    name: key, value: draft[key], spellcheck: "false", autocomplete: "off", ...props, oninput: ({ target }) => edit(() => (draft[key] = target.value)),
  }, options.filter(Boolean).map(([value, text]) => h("option", { value }, text)));

  function fileView(file, i) {
    const plain = file.text.replace(/[\n\r\t]/g, "");
    return card({
      title: i ? null : "Policy",
      tools: i > 0 && [
        h("input.mono", { "aria-label": "File name", required: true, placeholder: "rules/push.rego", value: file.path, oninput: ({ target }) => edit(() => (file.path = target.value)) }),
        h("button.bad", { type: "button", onclick: () => edit(() => draft.files.splice(i, 1)) }, "Remove file"),
      ],
    },
    visible(plain) != plain && h("p.notice.medium", "This text has invisible or control characters. The review before saving spells them out."),
    h("textarea.mono", {
      "aria-label": i ? `Text of ${file.path}` : "Policy text", value: file.text, wrap: "off", spellcheck: "false", rows: Math.min(Math.max(file.text.split("\n").length + 2, i ? 8 : 16), 36),
      oninput: ({ target }) => edit(() => Object.assign(file, { text: target.value, bytes: undefined })),
    }));
  }

  function form(data) {
    draft ??= draftOf(data);
    return h("form.beside", { onsubmit: (event) => (event.preventDefault(), check(true)) },
      h("div.stack",
        restored && h("p.notice.accent", "This is your unsaved draft from earlier."),
        !kept && h("p.notice.medium", "The browser has no room to keep this draft, so it is lost if you leave the page."),
        h("div", { role: "status", hidden: !verdict }, verdict && h("div.notice", { class: verdict.tone }, errorLines(verdict.text))),
        draft.files.map(fileView),
        h("div.row", h("button", { type: "button", onclick: () => edit(() => draft.files.push({ path: "", text: "" })) }, icon("plus"), "Add a file"), h("span.dim", "For the Rego, detections and parents that the policy names."))),
      card({ title: "Settings" }, h("div.stack.padded",
        !name && field("Name", control("input", "name", { required: true, maxlength: 63 }), ["Lower-case letters, digits and ._- The name ", h("code", "baseline"), " binds every sandbox."]),
        !isBaseline(draft.name.trim()) && [
          field("For", control("select", "scope", {}, [["labels", "Sandboxes with these labels"], ["any", "Any sandbox"], name && !data.version.selector && ["none", "No sandbox"]])),
          draft.scope == "labels" && field("Labels", control("input", "labels", { placeholder: "team=web, env=ci" })),
          field("Priority", control("input", "priority", { type: "number", required: true, min: -1e9, max: 1e9 }), "Of several that match, the highest holds."),
        ],
        field("If a running sandbox cannot take it", control("select", "whenStale", {}, [["WHEN_STALE_ISOLATE", "Isolate it"], ["WHEN_STALE_KEEP", "Let it run on"]]), "Rules on files and processes are fixed at its start."),
        h("button.primary", "Review and save"),
        h("div.row",
          h("button", { type: "button", onclick: () => check(false) }, "Check"),
          h("button.quiet", { type: "button", onclick: () => leave(link(name ? ["policies", name] : ["policies"])) }, "Discard")))));
  }

  return () => [heading(page.title, "A saved version takes effect at once in the sandboxes that run."), loaded(original, form)];
}
