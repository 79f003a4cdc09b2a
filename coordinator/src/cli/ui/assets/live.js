// Keeps the page current: asks for it again every second, and changes only what differs, so that
// focus, selection and scrolling stay as they are. Without this script the page works by reloading.

const POLL_INTERVAL_MS = 1000;
const ENDED = "Not live: `drover ui` has ended. Run it again for a new link.";

const form = document.querySelector("form");

/** The version of the page that is shown. */
let etag = "";

/**
 * @param {Node} shown
 * @param {Node} fresh
 */
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName) {
    shown.parentNode?.replaceChild(fresh, shown);
  } else if (shown instanceof Element && fresh instanceof Element) {
    // A list that is being chosen from must hold still.
    if (shown instanceof HTMLSelectElement && shown === document.activeElement) return;
    updateAttributes(shown, fresh);
    const [old, now] = [[...shown.childNodes], [...fresh.childNodes]];
    now.forEach((child, index) => {
      const counterpart = old[index];
      if (counterpart) update(counterpart, child);
      else shown.append(child);
    });
    old.slice(now.length).forEach((child) => child.remove());
  } else {
    shown.nodeValue = fresh.nodeValue;
  }
}

/**
 * @param {Element} shown
 * @param {Element} fresh
 */
function updateAttributes(shown, fresh) {
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // Which logs are unfolded is the reader's choice.
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
}

/** @param {string} text */
function showOutage(text) {
  const outage = document.getElementById("outage");
  if (outage && outage.textContent !== text) outage.textContent = text;
}

async function refresh() {
  const { href } = location;
  const response = await fetch(href, { headers: etag ? { "If-None-Match": etag } : {} });
  if (response.status === 304) return;
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (href !== location.href) return;
  etag = response.headers.get("ETag") ?? "";
  const outage = page.getElementById("outage")?.textContent ?? "";
  showOutage(outage);
  // In an outage only the filters still work; other pages would lose their logs and timelines.
  const [shown, fresh] = [document.querySelector("main"), page.querySelector("main")];
  if (shown && fresh && (!outage || form)) update(shown, fresh);
}

async function refreshOrShowOutage() {
  try {
    await refresh();
  } catch {
    etag = "";
    showOutage(ENDED);
  }
}

form?.addEventListener("input", () => {
  const fields = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
  history.replaceState(null, "", `?${new URLSearchParams(fields.filter(([, value]) => value))}`);
  etag = "";
  void refreshOrShowOutage();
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
  if (!document.hidden) await refreshOrShowOutage();
}
