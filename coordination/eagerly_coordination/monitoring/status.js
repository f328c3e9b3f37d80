// Keeps the status page current. It fetches the page again, and changes only the nodes that differ, so the browser
// keeps the scroll position, the focus, the selection and any open <details>. Selected text is left as it is until the
// selection ends, so that it can be copied.
"use strict";

const REFRESH_MS = 1000 * Number(document.body.dataset.refresh);
const TIMEOUT_MS = 8000;

const pauseButton = document.getElementById("pause");
const updatesLabel = document.getElementById("updates");
const outageNotice = document.getElementById("outage");

let isPaused = false;
let isFetching = false;
let updatedAt = new Date();

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Siblings that have the same identity are matched in order.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const { key, label } = node.dataset;
  return `${node.nodeName} ${key ?? label ?? node.getAttribute("class") ?? ""}`;
}

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(node)) node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, fresh);
}

function updateChildren(parent, freshParent) {
  const unmatched = new Map();
  for (const child of [...parent.childNodes].reverse()) {
    if (!unmatched.has(identity(child))) unmatched.set(identity(child), []);
    unmatched.get(identity(child)).push(child);
  }
  const children = [...freshParent.childNodes].map((fresh) => {
    const child = unmatched.get(identity(fresh))?.pop();
    if (child) update(child, fresh);
    return child ?? fresh;
  });
  for (const child of [...unmatched.values()].flat()) {
    if (!isSelected(child)) child.remove();
  }
  // Moving a node clears its focus and its selection, so such a node stays, and the others move around it.
  const wanted = new Set(children);
  let next = parent.firstChild;
  for (const child of children) {
    while (next && !wanted.has(next)) next = next.nextSibling;
    const isInUse = () => child.isConnected && (child.contains(document.activeElement) || isSelected(child));
    if (child === next || (child.parentNode === parent && isInUse())) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

async function fetchPage() {
  // The address is rebuilt because fetch() refuses one that holds a password.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { status: response.status, title: page.title, main: response.ok ? page.querySelector("main") : null };
}

function showOutage(problem) {
  const message = problem && `${problem} This page shows the state at ${updatedAt.toLocaleTimeString()}.`;
  if (outageNotice.textContent !== message) outageNotice.textContent = message;
  outageNotice.hidden = !problem;
  document.body.classList.toggle("stale", Boolean(problem));
}

function showUpdates() {
  pauseButton.textContent = isPaused ? "Resume" : "Pause";
  updatesLabel.textContent = `${isPaused ? "Paused at" : "Updated"} ${updatedAt.toLocaleTimeString()}`;
}

async function refresh() {
  if (isPaused || isFetching || document.hidden) return;
  isFetching = true;
  const page = await fetchPage().catch(() => null);
  isFetching = false;
  if (isPaused) return;
  if (page === null) {
    showOutage("The coordinator is not answering.");
  } else if (page.status === 401) {
    showOutage("The coordinator no longer accepts this token. Reload the page to enter another.");
  } else if (page.main === null) {
    showOutage(`The coordinator is not answering (HTTP status ${page.status}).`);
  } else {
    updateChildren(document.querySelector("main"), page.main);
    document.title = page.title;
    updatedAt = new Date();
    showOutage("");
    showUpdates();
  }
}

pauseButton.hidden = false;
pauseButton.addEventListener("click", () => {
  isPaused = !isPaused;
  showUpdates();
  refresh();
});
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
showUpdates();
