// Making elements and writing figures. Text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const spelled = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

// With a direction mark, one name could read as another.
const inOrder = (text) => text.replace(/\p{Bidi_Control}/gu, spelled);

// Writing the same text again would end a selection, and be read aloud again.
function write(node, given) {
  const text = inOrder(given);
  if (node.textContent !== text) node.textContent = text;
}

const count = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

function duration(seconds) {
  if (seconds === 0) return "0";
  if (seconds < 0.001) return count(seconds * 1e6) + " µs";
  if (seconds < 1) return count(seconds * 1e3) + " ms";
  if (seconds < 120) return count(seconds) + " s";
  if (seconds < 7200) return count(seconds / 60) + " min";
  if (seconds < 172800) return count(seconds / 3600) + " h";
  return count(seconds / 86400) + " days";
}

// A key is any bytes. Controls and direction marks are spelled out, and a long one loses its middle.
function keyText(text) {
  const characters = [...text.replace(/[\p{Cc}\p{Cf}]/gu, spelled)];
  return (characters.length > 100 ? [...characters.slice(0, 60), "…", ...characters.slice(-30)] : characters).join("");
}

const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const moment = (time, second) =>
  new Date(time * 1000).toLocaleString("en-GB", {
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second, timeZoneName: "short",
  });

// A policy's decision has the sizes that it asked for, and those that came of it. A resize has the latter.
function sizeChange(decision) {
  const change = (name) => {
    const before = decision["old_" + name], asked = decision["asked_" + name] ?? decision[name];
    const after = decision.applied === false ? asked : decision["new_" + name] ?? decision[name];
    const cut = name === "max" && asked > after ? `\n(it asked for ${asked})` : "";
    return (before === after ? `${name} ${after}` : `${name} ${before} → ${after}`) + cut;
  };
  const held = decision.applied === false ? `not applied (${decision.overridden ? "overridden" : "dry run"}):\n` : "";
  return `${held}${change("min")}, ${change("max")}`;
}
