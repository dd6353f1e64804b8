// Lists a JSON reply's values, each shaded by its confidence, and highlights the quoted ones in the prompt.

import { $, element } from "./dom.js";

// A number as the reply wrote it, since JavaScript would round a long one.
class Numeral {
  constructor(text) { this.text = text; }
}

function parseKeepingNumerals(text) {
  return JSON.parse(text, (_key, value, context) => (
    typeof value === "number" ? new Numeral(context?.source ?? String(value)) : value
  ));
}

function valueText(root, pointer) {
  const steps = pointer.split("/").slice(1).map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
  const value = steps.reduce((parent, step) => parent?.[step], root);
  if (value instanceof Numeral) return value.text;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const contents = Object.keys(value).length ? "…" : "";
  return Array.isArray(value) ? `[${contents}]` : `{${contents}}`;
}

// The style sheet mixes the node's background from this.
function shaded(node, confidence) {
  node.style.setProperty("--confidence", `${Math.round(100 * confidence)}%`);
  node.classList.add("shaded");
  return node;
}

function valueRow(pointer, field, text) {
  const value = element("td", "");
  value.append(shaded(element("span", "value", text), field.confidence));
  if (field.overridden) {
    const flag = element("span", "flag", "overridden");
    flag.title = "The schema or a limit kept the model from its own choice";
    value.append(" ", flag);
  }
  const row = element("tr", "");
  const name = element("th", "");
  for (const step of (pointer || "the reply").split(/(?=\/)/)) name.append(step, element("wbr", ""));
  row.append(name, value, element("td", "confidence", field.confidence.toFixed(2)));
  return row;
}

// The prompt, cut wherever a quote starts or ends. Each piece has the quotes that cover it, which may overlap.
function piecesOf(prompt, quotes) {
  const characters = Array.from(prompt);  // spans count code points, and a string's indices do not
  const cuts = [...new Set([0, characters.length, ...quotes.flatMap((quote) => quote.span)])].sort((a, b) => a - b);
  return cuts.slice(1).map((end, index) => ({
    text: characters.slice(cuts[index], end).join(""),
    covering: quotes.filter(({ span }) => span[0] < end && end <= span[1]),
  }));
}

function markedPiece({ text, covering }) {
  if (!covering.length) return text;
  const mark = shaded(element("mark", "", text), Math.min(...covering.map((quote) => quote.confidence)));
  mark.title = covering.map((quote) => quote.pointer).join(", ");
  for (const quote of covering) quote.marks.push(mark);
  return mark;
}

// Pointing at a quoted value's row, or moving the focus there, picks its quote out.
function linkToMarks({ row, marks }) {
  const pick = (isPicked) => () => {
    for (const mark of marks) mark.classList.toggle("picked", isPicked);
    const source = $("#source");
    const top = marks[0].offsetTop;
    if (isPicked && (top < source.scrollTop || top > source.scrollTop + source.clientHeight - 20)) source.scrollTop = top;
  };
  row.tabIndex = 0;
  for (const name of ["mouseenter", "focus"]) row.addEventListener(name, pick(true));
  for (const name of ["mouseleave", "blur"]) row.addEventListener(name, pick(false));
}

export function showFields(prompt, reply, fields) {
  const root = parseKeepingNumerals(reply);
  const entries = Object.entries(fields).map(([pointer, field]) => (
    { ...field, pointer, row: valueRow(pointer, field, valueText(root, pointer)), marks: [] }
  ));
  const quotes = entries.filter((entry) => entry.span);
  $("#values tbody").replaceChildren(...entries.map((entry) => entry.row));
  $("#source").replaceChildren(...piecesOf(prompt, quotes).map(markedPiece));
  quotes.forEach(linkToMarks);
  $("#quotes .figures").textContent = quotes.length ? "" : 'none; mark a string with "x-quote": true';
  $("#values").hidden = $("#quotes").hidden = !entries.length;
}
