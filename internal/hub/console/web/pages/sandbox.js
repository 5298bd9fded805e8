// One sandbox: who it is, what holds it, and the buttons that act on it. Its story is drawn by ui/story.js.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link, linkWith } from "../lib/router.js";
import { command, compact, duration, millis, number, plural, sentence, size } from "../lib/text.js";
import { icon } from "../ui/icons.js";
import { ago, card, empty, facts, figure, heading, labels, loaded, moment, oneLine, SEVERITIES, tabs, tag } from "../ui/parts.js";
import { questionView } from "../ui/questions.js";
import { policyState, versionLinks } from "../ui/rollout.js";
import { sandboxLink, stateTags } from "../ui/sandboxes.js";
import { steering } from "../ui/steering.js";
import { storyViews } from "../ui/story.js";
import { explain } from "../ui/why.js";

const LOG_STATES = new Map([["intact", ["intact", "good", "check"]], ["running", ["intact so far", "good", "check"]], ["incomplete", ["incomplete", "medium", "finding"]]]);

const hex = (base64 = "") => Array.from(atob(base64), (c) => c.charCodeAt(0).toString(16).padStart(2, "0")).join("");
const code = (text) => text && h("code", text);

/** @type {import("../lib/page.js").Opener} */
export function open(page) {
  // A name can pass to a newer sandbox, so the page keeps to the first that it finds.
  let id = (page.title = page.path[1]);
  const record = page.source(async (signal) => {
    const answer = await call("FleetService/GetSandbox", { sandbox: id }, { signal });
    [id, page.title] = [answer.sandbox.id, answer.sandbox.name ?? answer.sandbox.id];
    return answer;
  }, (data) => (data?.sandbox.ended ? 10000 : 2000));

  let parts;
  return () => [!record.data && record.error && heading(h("bdi", id), h("a", { href: link(["sandboxes"]) }, "All sandboxes")), loaded(record, (data) => (parts ??= openParts(page, record))(data))];
}

/** Sets up what needs the sandbox's id. */
function openParts(page, record) {
  const sandbox = record.data.sandbox.id, box = () => record.data.sandbox;
  // A report costs the hub several readings of the log, so it is asked for again only when the log has grown.
  let told = {};
  const report = page.source(async (signal) => {
    const state = `${box().events} ${box().state} ${box().alarm}`;
    if (state != told.state) told = { state, report: box().events ? JSON.parse((await call("CaseService/GetReport", { sandbox }, { signal, patient: true })).json) : null };
    return told.report;
  }, 2000);
  const policy = page.source(async (signal) => (await call("PolicyService/ListPolicyStatus", { sandbox }, { signal })).sandboxes?.[0] ?? {}, 4000);
  const why = (seq) => explain(sandbox, seq, { name: box().name });
  const story = storyViews(page, sandbox, why);

  function ask(event) {
    event.preventDefault();
    why(event.target.elements.seq.value || 0);
  }

  let linked = "";
  function followLink() {
    const seq = page.get("why");
    if (seq != linked && /^\d+$/.test(seq)) why(seq).signal.addEventListener("abort", () => page.get("why") == seq && page.set({ why: null }));
    linked = seq;
  }

  return ({ sandbox: box, receipt }) => {
    followLink();
    const r = report.data, tab = page.get("tab") in story ? page.get("tab") : "summary";
    const questions = page.attention.approvals.data?.questions?.filter((q) => q.sandbox == sandbox) ?? [];
    const reported = (view) => loaded(report, (r) => (r ? view(r) : card({}, empty("No event has arrived yet."))));
    return [
      heading([h("bdi", box.name ?? box.id), stateTags(box)], oneLine(command(box.command)), steering(box)),
      box.alarm && h("p.notice.critical", { role: "alert" }, h("b", "The hub has an alarm about this log. "), h("bdi", sentence(box.alarm))),
      r?.integrity.state == "damaged" && h("p.notice.bad", { role: "alert" }, h("b", "The log is damaged. "), `This page has only the ${plural(r.integrity.events, "event")} before the damage.`),
      box.state == "unreachable" && h("p.notice.medium", h("b", "The hub cannot reach this sandbox's warden. "), "It may still run, under the last policy that it had. ", box.lastEvent && ["Its last event came ", ago(box.lastEvent), "."]),
      r?.totals.gaps > 0 && h("p.notice.medium", h("b", "The record is not complete. "), `The log has ${plural(r.totals.gaps, "gap")}.`),
      questions.length > 0 && card({ title: "Waiting for an answer", about: questions.length > 5 && `the first 5 of ${questions.length}` }, questions.slice(0, 5).map(questionView)),
      figures(box, r),
      h("div.tabbed",
        tabs(tab, [
          ["summary", "Summary"], ["timeline", "Timeline"], ["processes", "Processes"], ["destinations", "Destinations", r && (r.destinations?.length ?? 0)],
          ["denials", "Denials"], ["agent", "Model and tools"], ["files", "Files", r && (r.files?.length ?? 0)],
        ]),
        h("form.row", { onsubmit: ask },
          h("input", { name: "seq", type: "number", min: 1, "aria-label": "Number of an event", placeholder: "Event no." }), h("button", "Why"),
          h("a.button", { href: link(["events"], { sandbox, range: "all" }) }, icon("search"), "All events"))),
      tab != "summary" ? reported(story[tab]) : h("div.beside.wide",
        h("div.stack", reported(story.summary)),
        h("div.stack", identity(box, r), policyCard(box, policy), logCard(box, receipt, r))),
      r?.left_out && h("p.dim", `Left out of this page: ${r.left_out.join("; ")}. The totals count them, and the log has them all.`),
    ];
  };
}

function figures(box, report) {
  const totals = report?.totals, known = (n, format = number) => (totals ? format(n) : "–");
  const tab = (tab) => linkWith({ tab, page: null, q: null, sort: null });
  const counts = { ...totals?.severities, info: (totals?.severities?.info ?? 0) - (box.expectedFindings ?? 0), expected: box.expectedFindings };
  const severities = [...SEVERITIES, "expected"].filter((name) => counts[name] > 0);
  return h("div.figures",
    figure("Findings", number(box.findings), { href: link(["findings"], { q: box.id, show: "all" }), tone: severities[0], note: severities.map((name) => `${number(counts[name])} ${name}`).join(", ") }),
    figure("Denials", number(box.denials), { href: tab("denials"), note: totals && `${number(report.denials?.length)} different` }),
    figure("Programs", known(totals?.programs), { href: tab("processes"), note: totals && "started" }),
    figure("Requests", known(totals?.requests), { href: tab("destinations"), note: totals && plural(report.destinations?.length, "destination") }),
    figure("Tool calls", known(totals?.tool_calls), { href: tab("agent"), note: totals && plural(totals.model_calls, "model call") }),
    figure("Tokens", known(totals?.input_tokens + totals?.output_tokens, compact), { href: tab("agent"), note: totals && `${compact(totals.input_tokens)} in, ${compact(totals.output_tokens)} out` }));
}

const identity = (box, report) => card({ title: "Identity" }, facts([
  ["Id", code(box.id)], ["Group", box.groupId && h("a", { href: link(["groups", box.groupId]) }, h("bdi", box.labels?.["zariba.group"]))],
  ["Owner", box.identity?.owner], ["Session", code(box.identity?.session)], ["Parent", box.identity?.parent && sandboxLink(box.identity.parent)],
  ["SPIFFE id", code(box.identity?.id)], ["Labels", labels(box.labels)], ["Command", code(report?.run.command)], ["Image", code(box.image)], ["Node", box.node && h("bdi", box.node)],
  ["Task", code(report?.run.task)], ["Trace", code(report?.run.trace_id)],
  ["Started (UTC)", box.started && [moment(box.started), !box.ended && [" · ", ago(box.started)]]],
  ["Ended", box.ended && [`after ${duration(millis(box.ended) - millis(box.started))}`, box.status != null && ` with status ${box.status}`, box.reason && [": ", h("bdi", box.reason)]]],
]));

const policyCard = (box, source) => card({ title: "Policy" }, loaded(source, ({ state, wanted, acknowledged, reason }) => facts([
  ["From the hub", acknowledged ? [versionLinks(acknowledged), policyState(state)] : wanted ? policyState(state) : h("span.dim", "none: it runs under its own")],
  ["Wanted", String(wanted) != String(acknowledged) && versionLinks(wanted)], ["Reason", reason && h("bdi", reason)], ["Digest", code(box.policy)],
])));

const logCard = (box, receipt, report) => card({ title: "Log" }, facts([
  ["Integrity", box.alarm ? tag("alarm", "critical", "finding") : report && tag(...(LOG_STATES.get(report.integrity.state) ?? [report.integrity.state, "bad", "finding"]))],
  ["Detail", report?.integrity.detail && h("bdi", report.integrity.detail)],
  ["Size", `${plural(box.events, "event")} in ${size(box.logBytes)}`],
  ["Hub's receipt", receipt ? (receipt.complete ? "for the whole log" : `up to event ${number(receipt.events)}`) : h("span.dim", "none yet")],
  ["Chain", code(hex(receipt?.chain))], ["Key", code(hex(box.logKey))],
  ["Gaps", report?.gaps?.map((gap) => h("p", code(`#${gap.seq} ${gap.text}`), " ", h("bdi", gap.reason)))],
]));
