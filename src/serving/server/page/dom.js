export const byId = id => document.getElementById(id);

// Strings become text nodes, so nothing from the server or the model is ever markup.
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
}

// Both are shares of the track.
export function bar(length, start = 0) {
  const fill = element("div", "");
  fill.style.width = `${100 * Math.min(length, 1)}%`;
  fill.style.marginLeft = `min(${100 * start}%, 100% - 2px)`;
  return element("div", "track", fill);
}

export function duration(ms) {
  if (ms == null) return "–";
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 100 ? 1 : 0)} ms`;
}

// Throws the server's own message, with the status.
export async function call(path, options = {}) {
  const key = byId("key").value.trim();
  const response = await fetch(path, {...options, headers: key ? {Authorization: `Bearer ${key}`} : {}});
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), {status: response.status});
}

export const pause = ms => new Promise(resolve => setTimeout(resolve, ms));
