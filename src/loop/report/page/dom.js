// The scripts of this folder are joined into one module, in the order that page.cc gives. All text enters the page as
// text nodes, never as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(child => child));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const plainNumber = new Intl.NumberFormat("en", {maximumSignificantDigits: 3}).format;
const wholeNumber = new Intl.NumberFormat("en", {maximumFractionDigits: 0}).format;
const capitalised = text => text.charAt(0).toUpperCase() + text.slice(1);

// As the terminal writes them.
function duration(ms) {
  if (ms == null) return "-";
  if (ms >= 120e3) return `${plainNumber(ms / 60e3)} min`;
  if (ms >= 999.5) return `${plainNumber(ms / 1e3)} s`;
  return `${plainNumber(ms < 1 ? Math.round(ms * 100) / 100 : ms)} ms`;
}

const cell = ({text, note, tone}) =>
  html("span", {class: `cell ${tone}`}, text, note && [text && " ", html("small", {}, note)]);

// `kind` is a class: "prose" lets the last column wrap.
function table({align, header, rows}, kind = "") {
  if (!rows.length) return null;
  const line = (tag, cells) => html("tr", {}, cells.map((content, i) => html(tag, {class: align[i]}, content)));
  return html("div", {class: `scroll ${kind}`}, html("table", {},
    header.length > 0 && html("thead", {}, line("th", header)),
    html("tbody", {}, rows.map(row => line("td", row.map(cell))))));
}

const quiet = text => text && html("p", {class: "quiet"}, text);
// A line breaks between its words, and not after the hyphens of a flag.
const code = line => html("code", {}, line.split(" ").map((word, i) => [i > 0 && " ", html("span", {}, word)]));
const bullets = sentences => sentences.length > 0 && html("ul", {}, sentences.map(text => html("li", {}, text)));
const block = (title, content) => content && html("div", {class: "block"}, html("h3", {}, title), content);

// Nothing if it has no content.
function section(id, title, caption, ...content) {
  if (!content.flat().some(part => part)) return null;
  return html("section", {id}, html("div", {}, html("h2", {}, title), quiet(caption)), content);
}
