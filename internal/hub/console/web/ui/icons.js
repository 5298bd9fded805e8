// Line icons on a grid of 16. Each stands beside words, and is hidden from screen readers.

import { h } from "../lib/dom.js";

const RING = "M8 1.8a6.2 6.2 0 100 12.4A6.2 6.2 0 008 1.8z";

const PATHS = {
  overview: "M2 2h5v6H2zM9.5 2H14v3.5H9.5zM9.5 8H14v6H9.5zM2 10.5h5V14H2z",
  sandbox: "M8 1.5l5.7 3.2v6.6L8 14.5l-5.7-3.2V4.7zM2.5 4.8L8 8l5.5-3.2M8 8v6.3",
  group: "M6 1.8h4v4H6zM1.5 10.2h4v4h-4zM10.5 10.2h4v4h-4zM8 5.8V8M3.5 10.2V8h9v2.2",
  finding: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  approval: RING + "M5.3 8.2l1.9 1.9 3.5-3.9",
  policy: "M8 1.5l5.5 2v4c0 3.4-2.2 5.7-5.5 7-3.3-1.3-5.5-3.6-5.5-7v-4z",
  search: "M7 2.2a4.8 4.8 0 100 9.6 4.8 4.8 0 000-9.6zM10.6 10.6L14 14",
  globe: RING + "M2 8h12M8 1.8c-3.4 3.4-3.4 9 0 12.4 3.4-3.4 3.4-9 0-12.4",
  block: RING + "M3.7 3.7l8.6 8.6",
  audit: "M3.5 1.8h9v12.4h-9zM6 5h4M6 8h4M6 11h2",
  keys: "M1.5 4h13v8h-13zM4 6.6h.1M6.7 6.6h.1M9.3 6.6h.1M12 6.6h.1M5 9.5h6",
  theme: RING + "M8 2v12M8 5.5l2.8-2.8M8 9l4.8-4.8M8 12.5l6-6",
  leave: "M6.5 2.5h-4v11h4M10.5 5l3 3-3 3M13.3 8H6",
  isolate: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 015 0V7",
  release: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 014.8-1",
  freeze: "M8 1.5v13M2.4 4.7l11.2 6.6M2.4 11.3l11.2-6.6M6.3 2.5L8 4l1.7-1.5M6.3 13.5L8 12l1.7 1.5",
  pause: "M5.5 3v10M10.5 3v10",
  play: "M4.5 2.8v10.4L13 8z",
  stop: "M3.5 3.5h9v9h-9z",
  download: "M8 2v8M4.8 7L8 10.2 11.2 7M2.5 13.5h11",
  check: "M3 8.5l3.2 3.2L13 4.5",
  close: "M4 4l8 8M12 4l-8 8",
  clock: RING + "M8 4.5V8l2.3 1.5",
  offline: "M2 2l12 12M1.5 6a10 10 0 012.2-1.5M7 3.6A9.5 9.5 0 0114.5 6M4 9a6 6 0 012.5-1.4M11 8.3l1 .7M8 12.5v.1",
  plus: "M8 3v10M3 8h10",
  up: "M4.5 9.5L8 6l3.5 3.5",
  down: "M4.5 6.5L8 10l3.5-3.5",
  // Each severity has a shape, for those who do not tell the colours apart.
  critical: "M8 2l6 6-6 6-6-6z",
  high: "M8 3l5.5 10h-11z",
  medium: "M4 4h8v8H4z",
  low: "M3.5 4.5h9L8 12.5z",
  info: "M8 4.5a3.5 3.5 0 100 7 3.5 3.5 0 000-7z",
};

const SOLID = ["critical", "high", "medium", "low", "info"];

/** @param {string} name */
export const icon = (name) => h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true, class: SOLID.includes(name) && "solid" }, h("path", { d: PATHS[name] }));
