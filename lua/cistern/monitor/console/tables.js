// The tables. A column is [heading, cell, class]. A cell gives text, or { label, name, look, press } for a button.
// A table may have a `look` for each row, and a name for the `rest` of the pool's figures, which none of its rows has.

const HIDDEN = "(needs the token)";
const clientName = (name) => name || "(unnamed)";
const mean = (sum, number) => (number > 0 ? duration(sum / number) : "");
const amount = (heading, field) => [heading, (row) => count(row[field]), "number"];
const timing = (heading, field) => [heading, (row) => (row[field] > 0 ? duration(row[field]) : ""), "number"];
const WHEN = ["Time", (row) => clock(row.time)];
const workerName = (pid, draining) => (draining ? `${pid} (old)` : String(pid));
const WORKER = ["Worker", (row) => workerName(row.worker, row.draining || row.exited)];
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// A kill names the holders that were drawn, so it cannot hit whoever has their connections by now.
function killButton(pool, what, connections, fields) {
  const holder = connections.map((connection) => connection.holder).join();
  const sharers = connections.reduce((sum, connection) => sum + connection.sharers, 0);
  const others = sharers > 0 ? ` So is the work of ${plural(sharers, "more statement")} in the same pipeline.` : "";
  const press = () => connections.length === 0
    ? say("warning", `Nothing was killed in pool ${pool.name}: that client holds none of the listed connections.`)
    : act("kill", pool.name, { ...fields, holder }, `In pool ${pool.name}, kill ${what}?\nWhat is not committed is lost.${others}`);
  return { label: "Kill", name: `Kill ${what}`, look: "danger", press };
}

function killClient({ name }, pool) {
  if (!name || name === "(other)") return "";
  const held = pool.connections.filter((connection) => connection.client === name);
  const worker = latest.partial ? held[0]?.worker : undefined;
  return killButton(pool, `the ${plural(held.length, "listed connection")} of ${name}`, held, { client: name, worker });
}

function killConnection(row, pool) {
  const use = row.state === "busy" ? `held by ${clientName(row.client)}${row.statement ? ` (${row.statement})` : ""}` : row.state;
  return killButton(pool, `connection ${row.id} of worker ${row.worker}, ${use}`, [row], { id: row.id, worker: row.worker });
}

function connectionState(row) {
  const state = row.running ? "running" : row.leaked ? "leaked" : row.state === "busy" ? "held" : row.state;
  return row.sharers > 0 ? `${state}, ${row.sharers} behind it` : state;
}

// The sizes have a column of their own.
function otherSettings({ settings = "" }) {
  const others = settings.replace(/(^|, )(min|max) = \d+(?=, |$)/g, "").replace(/^, /, "");
  return others && ` (${others})`;
}

// The look and the first words of each state of an action.
const OUTCOMES = { done: ["ok", ""], incomplete: ["warning", "So far: "], no_effect: ["warning", "No effect: "], failed: ["critical", "Failed: "] };

const SOURCES = { configured: "configuration", fleet: "fleet", server: "this server" };

function resetButton({ name, source }, pool) {
  if (source === "configured") return "";
  const question = `In pool ${pool.name}, take back the value of ${name} that was set for ${source === "fleet" ? "the whole fleet" : "this server"}?`;
  return { label: "Reset", name: `Reset ${name}`, look: "", press: () => act("reset_params", pool.name, { name, scope: source }, question) };
}

function heldLock({ lock, mode, relation }) {
  if (lock === "transactionid" || lock === "tuple") return relation ? `a row of ${relation}` : "a row";
  return `${mode}${lock === "relation" ? ` on ${relation ?? "a table"}` : `, ${lock}`}`;
}

function blockerSession({ pid, ours, application, user }) {
  const who = [ours && "ours", application, user && `role ${user}`].filter(Boolean).join(", ");
  return `${pid ?? "a prepared transaction"}${who && ` (${who})`}`;
}

const blockerState = ({ state, idle_for }) => (state ?? "not known") + (idle_for >= 1 ? ` for ${duration(idle_for)}` : "");

const UPKEEP = "(checks, cleaning and cistern's own work)";
const WORK = [
  amount("Busy", "busy"), amount("Waiting", "waiting"), amount("Served/s", "throughput"), amount("Refused/s", "refusal_rate"),
  timing("Mean hold", "hold_mean"),
];

const TABLES = {
  params: { empty: "The policy has no parameters.", key: (row) => row.name, columns: [
    ["Parameter", (row) => row.name, "wrap"], ["Value", (row) => row.value ?? HIDDEN, "code"],
    ["Configured", (row) => row.configured ?? "", "code"], ["From", (row) => SOURCES[row.source]], ["", resetButton, "press"],
  ] },
  servers: { empty: "", look: (row) => (row.state === "serving" ? "" : "warning"), key: (row) => row.pool, columns: [
    ["Pool", (row) => row.pool, "wrap"], ["Server", (row) => row.address ?? "primary", "wrap"],
    ["State", (row) => row.state + (row.reason ? `: ${row.reason}` : ""), "wrap"],
    ["Lag", (row) => (row.lag === undefined ? "" : duration(row.lag)), "number"], amount("Served/s", "throughput"),
    amount("Busy", "busy"), amount("Open", "total"), amount("Max", "max"), amount("Waiting", "waiting"),
    ["Sent elsewhere", (row) => (row.is_replica ? count(row.resent) : ""), "number"],
  ] },
  kinds: { empty: "No callers lately.", rest: UPKEEP, key: (row, index) => index, columns: [
    ["Kind", (row) => (row.name === undefined ? HIDDEN : clientName(row.name)), "wrap"], ...WORK, timing("Mean wait", "wait_mean"),
  ] },
  keys: { empty: "No key is crowded.", rest: "(other keys, or none)", key: (row, index) => index, columns: [
    ["Key", (row) => (row.key === undefined ? HIDDEN : keyText(row.key)), "wrap"], ...WORK,
  ] },
  blockers: { empty: "", key: (row, index) => index, columns: [
    ["Backend", blockerSession, "wrap"], amount("Blocks", "blocked"), ["Holds", heldLock, "wrap"], ["State", blockerState, "wrap"],
    timing("For", "blocking_for"), timing("Transaction", "age"),
    ["Latest statement", (row) => row.statement ?? (row.state && !latest.revealed ? HIDDEN : ""), "code"],
  ] },
  actions: { empty: "No actions yet.", look: (row) => (row.state === "done" ? "" : OUTCOMES[row.state][0]), key: (row) => row.number, columns: [
    WHEN,
    ["Action", (row) => row.summary + (row.values ? ` ${row.values}` : "") + (row.reason ? `: ${row.reason}` : ""), "wrap"],
    ["Outcome", (row) => OUTCOMES[row.state][1] + row.result, "wrap"],
  ] },
  decisions: { empty: "No decision yet.", look: (row) => (row.applied === false ? "unapplied" : ""), key: (row) => `${row.worker} ${row.time}`, columns: [
    WHEN, WORKER, ["Size", sizeChange, "lines"],
    ["Reason", (row) => (row.source === "policy" || row.reason?.startsWith(row.source) ? "" : `${row.source}: `) + (row.reason ?? "") + otherSettings(row), "wrap"],
  ] },
  clients: { empty: "No callers yet.", rest: UPKEEP, key: (row) => row.name, columns: [
    ["Client", (row) => clientName(row.name), "wrap"],
    amount("Busy", "busy"), amount("Waiting", "waiting"), amount("Served", "acquired"),
    ["Refused", (row) => count(row.rejected + row.timeouts), "number"],
    ["Mean hold", (row) => mean(row.hold_seconds, row.acquired - row.busy), "number"],
    ["", killClient, "press"],
  ] },
  statements: { empty: "No statements yet.", key: (row, index) => row.sql ?? index, columns: [
    ["Statement", (row) => row.sql ?? HIDDEN, "code"],
    amount("Calls", "calls"), ["Mean", (row) => mean(row.seconds, row.calls), "number"],
    timing("Slowest", "slowest"), timing("In all", "seconds"), amount("Errors", "errors"),
  ] },
  connections: { empty: "No connections.", key: (row) => `${row.worker} ${row.id}`, columns: [
    WORKER, ["Id", (row) => String(row.id)], ["Backend", (row) => String(row.backend_pid ?? "")],
    ["State", connectionState],
    ["Client", (row) => row.client ?? "", "wrap"],
    timing("Held", "held_for"), timing("Unused", "idle_for"), timing("Age", "age"),
    ["Statement", (row) => row.statement ?? (row.running ? HIDDEN : ""), "code"],
    ["", killConnection, "press"],
  ] },
  leaks: { empty: "No leaks.", key: (row) => `${row.worker} ${row.id} ${row.time}`, columns: [
    WHEN, ["Client", (row) => clientName(row.client), "wrap"], ["Acquired at", (row) => (row.where ?? "").replace(/^.+(\/[^/]*\/[^/]*)$/, "…$1"), "wrap"],
    timing("Unused", "idle_for"), ["Outcome", (row) => `${row.action}: ${row.reason}`, "wrap"],
  ] },
  workers: { empty: "No workers.", key: (row) => row.worker, columns: [
    WORKER, ["State", (row) => row.state], amount("Served/s", "throughput"), amount("Busy", "busy"),
    amount("Open", "total"), amount("Max", "max"), amount("Waiting", "waiting"),
  ] },
  threads: { empty: "", key: (row) => row.name, columns: [
    ["Name", (row) => row.name, "wrap"], amount("Active", "active"), amount("Threads", "threads"), amount("Max", "max"),
    amount("Queued", "queued"), timing("Oldest wait", "oldest_wait"), amount("Completed", "completed"),
    amount("Failed", "failed"), amount("Rejected", "rejected"),
  ] },
};

function writeCell(cell, value) {
  if (typeof value === "string") return write(cell, value);
  if (!cell.firstElementChild) cell.append(element("button", { class: value.look }, value.label));
  cell.firstElementChild.setAttribute("aria-label", value.name);
  cell.firstElementChild.onclick = value.press;
}

// A phone has no room for columns, and shows each cell with its heading.
const cellsOf = (table) => table.columns.map(([heading, , look]) => element("td", { class: look ?? "", "data-heading": heading }));

// Each table that has a rest starts with a name, the busy connections and the waiters.
function drawRest(table, rest) {
  const isShown = table.lines.size > 0 && rest?.busy + rest?.waiting > 0;
  table.foot.replaceChildren(...(isShown ? [element("tr", {}, ...cellsOf(table))] : []));
  if (isShown) [table.rest, count(rest.busy), count(rest.waiting)].forEach((text, column) => write(table.foot.rows[0].cells[column], text));
}

// A click leaves the focus on its button, but not the kind that is shown.
const isAimedAt = (node) => node.matches(":hover") || node.querySelector(":focus-visible") !== null;

// While the pointer or the keyboard's focus is in a table with buttons, its rows keep their places, so that a press
// cannot land on another connection. The row that is aimed at fades when its holder ends, and the next gets a new row.
function drawTable(id, rows, pool) {
  const table = TABLES[id];
  const frozen = isAimedAt(table.body) && table.body.querySelector("button");
  const shown = new Map();
  rows.forEach((row, index) => {
    const key = table.key(row, index);
    let line = table.lines.get(key);
    if (line && line.holder !== row.holder && isAimedAt(line)) {
      table.lines.set(Symbol(), line);
      line = undefined;
    }
    line ??= element("tr", {}, ...cellsOf(table));
    line.className = table.look?.(row) ?? "";
    line.holder = row.holder;
    table.columns.forEach(([, cell], column) => writeCell(line.cells[column], cell(row, pool)));
    const next = table.body.rows[shown.size] ?? null;
    if (frozen ? !line.isConnected : next !== line) table.body.insertBefore(line, frozen ? null : next);
    shown.set(key, line);
  });
  for (const [key, line] of table.lines) {
    if (shown.has(key)) continue;
    line.classList.add("gone");
    if (frozen) shown.set(key, line);
    else line.remove();
  }
  table.lines = shown;
  drawRest(table, pool?.unlisted[id]);
  table.body.parentNode.hidden = shown.size === 0;
  table.note.hidden = shown.size > 0;
}

function clearTables() {
  for (const [id, table] of Object.entries(TABLES)) {
    table.body.replaceChildren();
    table.lines.clear();
    drawTable(id, []);
  }
}

for (const [id, table] of Object.entries(TABLES)) {
  const headings = table.columns.map(([heading, , look]) => element("th", { scope: "col", class: look ?? "" }, heading));
  Object.assign(table, { body: element("tbody"), foot: element("tfoot"), note: element("p", {}, table.empty), lines: new Map() });
  const whole = element("table", { hidden: "" }, element("thead", {}, element("tr", {}, ...headings)), table.body, table.foot);
  fill(byId(id), { tabindex: 0, role: "region", "aria-label": id }, [whole, table.note]);
}
