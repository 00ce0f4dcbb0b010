// The tables. A column is [heading, cell, class]. A cell gives text, or { label, name, press } for a button.

const HIDDEN_SQL = "(needs the token)";
const clientName = (name) => name || "(unnamed)";
const mean = (sum, number) => (number > 0 ? duration(sum / number) : "");
const amount = (heading, field) => [heading, (row) => count(row[field]), "number"];
const timing = (heading, field) => [heading, (row) => (row[field] > 0 ? duration(row[field]) : ""), "number"];
// A phone leaves a minor column out.
const minor = ([heading, cell, look]) => [heading, cell, `${look ?? ""} minor`];
const WHEN = ["Time", (row) => clock(row.time)];
const WORKER = ["Worker", (row) => String(row.worker)];

function reach(action) {
  const taken = action.members === undefined ? "sent" : `${action.applied} of ${action.members}`;
  const place = action.scope === "fleet" ? `${taken} members of the fleet` : `${taken} workers, this server only`;
  return (action.killed === undefined ? "" : `${action.killed} killed; `) + place + (action.error ? `: ${action.error}` : "");
}

function killButton(what, fields) {
  return { label: "Kill", name: `Kill ${what}`, press: () => act("kill", fields, `Kill ${what}? What is not committed is lost.`) };
}

const TABLES = {
  actions: { empty: "No actions yet.", key: (row) => row.number, columns: [
    WHEN,
    ["Action", (row) => row.summary + (row.reason ? `: ${row.reason}` : ""), "wrap"],
    ["Taken by", reach, "wrap"],
  ] },
  decisions: { empty: "No change of size yet.", key: (row) => `${row.worker} ${row.time}`, columns: [
    WHEN, minor(WORKER), ["Size", sizeChange],
    ["Reason", (row) => (row.source === "policy" || row.source === row.reason ? "" : `${row.source}: `) + (row.reason ?? ""), "wrap"],
  ] },
  clients: { empty: "No callers yet.", key: (row) => row.name, columns: [
    ["Client", (row) => clientName(row.name), "wrap"],
    amount("Busy", "busy"), amount("Waiting", "waiting"), minor(amount("Served", "acquired")),
    ["Refused", (row) => count(row.rejected + row.timeouts), "number"],
    minor(["Mean hold", (row) => mean(row.hold_seconds, row.acquired), "number"]),
    ["", (row) => row.name && row.name !== "(other)" ? killButton(`the connections of ${row.name}`, { client: row.name }) : "", "press"],
  ] },
  statements: { empty: "No statements yet.", key: (row, index) => row.sql ?? index, columns: [
    ["Statement", (row) => row.sql ?? HIDDEN_SQL, "code"],
    minor(amount("Calls", "calls")), ["Mean", (row) => mean(row.seconds, row.calls), "number"],
    timing("Slowest", "slowest"), minor(timing("In all", "seconds")), minor(amount("Errors", "errors")),
  ] },
  connections: { empty: "No connections.", key: (row) => `${row.worker} ${row.id}`, columns: [
    minor(WORKER), minor(["Id", (row) => String(row.id)]), minor(["Backend", (row) => String(row.backend_pid ?? "")]),
    ["State", (row) => (row.running ? "running" : row.state === "busy" ? "held" : row.state)],
    ["Client", (row) => row.client ?? "", "wrap"],
    timing("Held", "held_for"), minor(timing("Unused", "idle_for")), minor(timing("Age", "age")),
    ["Statement", (row) => row.statement ?? (row.running ? HIDDEN_SQL : ""), "code"],
    ["", (row) => killButton(`connection ${row.id} of worker ${row.worker}`, { id: row.id, worker: row.worker }), "press"],
  ] },
  leaks: { empty: "No leaks.", key: (row) => `${row.worker} ${row.id} ${row.time}`, columns: [
    WHEN, ["Client", (row) => clientName(row.client), "wrap"], ["Acquired at", (row) => (row.where ?? "").replace(/^.+(\/[^/]*\/[^/]*)$/, "…$1"), "wrap"],
    timing("Unused", "idle_for"), minor(["Outcome", (row) => `${row.action}: ${row.reason}`, "wrap"]),
  ] },
  workers: { empty: "No workers.", key: (row) => row.worker, columns: [
    WORKER, ["State", (row) => row.state], minor(amount("Served/s", "throughput")), amount("Busy", "busy"),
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
  if (!cell.firstElementChild) cell.append(element("button", { class: "danger", "aria-label": value.name }, value.label));
  cell.firstElementChild.onclick = value.press;
}

// While the pointer or the focus is in a table with buttons, its rows keep their places, so that a press
// cannot land on another connection.
function drawTable(id, rows) {
  const table = TABLES[id];
  const frozen = table.body.matches(":hover, :focus-within") && table.body.querySelector("button");
  const shown = new Map();
  rows.forEach((row, index) => {
    const key = table.key(row, index);
    const line = table.lines.get(key) ?? element("tr", {}, ...table.columns.map(([, , look]) => element("td", { class: look ?? "" })));
    table.columns.forEach(([, cell], column) => writeCell(line.cells[column], cell(row)));
    line.classList.remove("gone");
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
  table.body.parentNode.hidden = shown.size === 0;
  table.note.hidden = shown.size > 0;
}

for (const [id, table] of Object.entries(TABLES)) {
  const headings = table.columns.map(([heading, , look]) => element("th", { scope: "col", class: look ?? "" }, heading));
  Object.assign(table, { body: element("tbody"), note: element("p", {}, table.empty), lines: new Map() });
  const whole = element("table", { hidden: "" }, element("thead", {}, element("tr", {}, ...headings)), table.body);
  fill(byId(id), { tabindex: 0, role: "region", "aria-label": id }, [whole, table.note]);
}
