// Keeps the page current by asking for it again every second, and says when it is not.
// Without this script the page works by reloading.

import { patch } from "./patch.js";

const POLL_INTERVAL_MS = 1000;
/** A suspended process or a dead tunnel refuses nothing, so only the wait tells of it. */
const PATIENCE_MS = 4000;
const ENDED = "Not live: `drover ui` has ended. Run it again for a new link.";
const SILENT = "Not live: `drover ui` does not answer. This is what was last known; still waiting.";

const form = document.querySelector("form");
const banner = document.getElementById("outage");

/** The version of the page that is shown. */
let etag = "";
/** What that version says of the coordinator; empty while it answers. */
let outage = banner?.textContent ?? "";

/** @param {string} text */
function showBanner(text) {
  if (banner && banner.textContent !== text) banner.textContent = text;
}

async function refresh() {
  const { href } = location;
  const response = await fetch(href, { headers: etag ? { "If-None-Match": etag } : {} });
  if (response.status === 304) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [shown, fresh] = [document.querySelector("main"), page.querySelector("main")];
  if (!shown || !fresh) throw new Error(`${response.status}: not a page of this \`drover ui\``);
  if (href !== location.href) return;
  etag = response.headers.get("ETag") ?? "";
  outage = page.getElementById("outage")?.textContent ?? "";
  // In an outage only the filters still work; other pages would lose their logs and timelines.
  if (outage && !form) return;
  document.title = page.title;
  patch(shown, fresh);
}

async function refreshOrSayWhyNot() {
  const timer = setTimeout(() => showBanner(SILENT), PATIENCE_MS);
  try {
    await refresh();
    showBanner(outage);
  } catch {
    etag = "";
    showBanner(ENDED);
  } finally {
    clearTimeout(timer);
  }
}

form?.addEventListener("input", () => {
  const fields = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
  history.replaceState(null, "", `?${new URLSearchParams(fields.filter(([, value]) => value))}`);
  etag = "";
  void refreshOrSayWhyNot();
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});

for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  if (!document.hidden) await refreshOrSayWhyNot();
}
