// Polls the server, shows what it says, and sends the operator's actions.

const INTERVAL = 1000, PATIENCE = 3000, ACTION_PATIENCE = 20000, HISTORY = 600;
const CAUSES = {
  database: "Database", client: "Client", kind: "Kind of work", key: "Hot key", rule: "Client rule", reserve: "Reserve", pool: "Pool",
  recovered: "Recovering", statement: "Failing statements", worker: "Worker", policy: "Policy", recording: "Recording", operator: "Paused",
  replica: "Replica",
};
const WRONG_TOKEN = "the token is wrong";

// Two consoles behind one address may have different tokens.
const TOKEN = `cistern token ${location.pathname}`;
let token = sessionStorage.getItem(TOKEN) ?? "";
// The action that the outcome is about, while some have yet to take it.
let awaited = null;
let latest = null, heardAt = null, histories = new Map(), timer, polls = 0;
// Only the operator changes this, once it is set: no action may fall to another pool.
const CHOICE = `cistern pool ${location.pathname}`;
let chosenPool = sessionStorage.getItem(CHOICE);

const currentPool = () => latest?.pools.find((pool) => pool.name === chosenPool);

function choosePool(name) {
  chosenPool = name;
  sessionStorage.setItem(CHOICE, name);
  clearTables();
}

function say(level, message) {
  awaited = null;
  Object.assign(byId("outcome"), { className: level, textContent: message, hidden: false });
}

function setToken(value) {
  token = value;
  sessionStorage.setItem(TOKEN, value);
}

async function request(path, options, patience, sent = token) {
  // A page opened as user:password@host may not fetch from an address that still has them.
  const response = await fetch(new URL(path, location.origin + location.pathname), {
    ...options,
    headers: sent ? { "X-Cistern-Token": sent } : {},
    signal: AbortSignal.timeout(patience),
  });
  const body = await response.json().catch(() => ({ error: `the answer is not cistern's (status ${response.status})` }));
  return { code: response.status, body };
}

function offer(select, options, chosen = select.value) {
  const signature = JSON.stringify(options);
  if (select.dataset.options === signature) return;
  select.dataset.options = signature;
  select.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

function notes(pool) {
  const others = latest.pools.filter((other) => other !== pool && other.diagnosis.level !== "ok");
  // The diagnosis names those that have this pool, unless it is of one worker.
  const isNamed = (worker) => !byId("worker").value && worker.pools.some(({ name }) => name === pool?.name);
  const stalled = latest.workers.filter((worker) => worker.state === "stalled" && !isNamed(worker));
  return [
    ...(pool?.diagnosis.also ?? []).map((finding) => finding.message),
    latest.partial && "This is one worker alone. Add lua_shared_dict cistern 4m to nginx.conf (in stream, cistern_stream) to see them all.",
    ...stalled.map((worker) => `Worker ${worker.pid} has not answered for ${duration(worker.silent_for)}; its connections are left out.`),
    pool?.override_left > 0 && `An override outranks the policy for another ${duration(pool.override_left)}.`,
    ...others.map((other) => `Pool ${other.name}: ${other.diagnosis.message}`),
  ].filter(Boolean);
}

function figures(pool) {
  const recent = pool.recent, refused = recent.rejection_rate + recent.timeout_rate;
  const failed = recent.error_rate > 0 ? `, ${count(recent.error_rate)} failed` : "";
  const isFailing = [pool.diagnosis, ...(pool.diagnosis.also ?? [])].some(({ cause }) => cause === "statement");
  const budget = pool.fleet ? `, budget ${count(pool.fleet.budget)}` : "";
  return [
    ["Served a second", count(recent.throughput), `${count(recent.query_rate)} statements${failed}`, isFailing && "warning"],
    ["Busy of open", `${pool.busy} / ${pool.total}`, `max ${pool.max}, limit ${pool.limit}${budget}`],
    ["Waiting", count(pool.waiting), `longest ${duration(pool.oldest_wait)}`, pool.oldest_wait >= 0.1 && "warning"],
    ["Wait p99", duration(recent.wait_p99), `p50 ${duration(recent.wait_p50)}`, recent.wait_p99 >= 0.1 && "warning"],
    ["Statement p99", duration(recent.query_p99), `p50 ${duration(recent.query_p50)}`],
    ["Refused a second", count(refused), `${count(pool.rejected + pool.timeouts)} in all`, refused > 0 && "critical"],
  ].map(([name, value, detail, level]) =>
    element("div", { class: level || "" }, element("dt", {}, name), element("dd", {}, value, element("small", {}, detail))));
}

function describePolicy(policy) {
  if (!policy) return "no policy";
  const version = policy.hash ? `hash ${policy.hash}, loaded ${moment(policy.loaded_at, "2-digit")}` : "not loaded";
  return [
    policy.path.split("/").pop(), version, policy.dry_run && "as a dry run",
    policy.edit_failed && "still running though its file has changed", policy.workers_differ && "not the same in every worker",
  ].filter(Boolean).join(", ");
}

function describeWindow(window, policy) {
  const when = {
    upcoming: `Next window: ${window.name}, in ${duration(Math.max(0, window.from - latest.time))}`,
    warming: `Warming up for the window ${window.name}`,
    open: policy?.window && policy.window !== window.name ? `Open, but not followed: the window ${window.name}` : `In the window ${window.name}`,
    cooling: `Cooling down after the window ${window.name}`,
  };
  return `${when[window.state]} (${moment(window.from)} to ${moment(window.to)}).`;
}

function showDiagnosis({ level, cause, message }) {
  byId("diagnosis").className = `banner ${level}`;
  write(byId("cause"), CAUSES[cause] ?? (level === "ok" ? "Healthy" : ""));
  write(byId("explanation"), message);
  document.title = `${level === "ok" ? "" : "⚠ "}${chosenPool ?? "no pool"} · cistern`;
}

function describeLocks(locks) {
  if (!locks) return "the server is asked when statements are slow or callers wait";
  if (locks.waiting === 0) return `no session waited for a lock at ${clock(locks.time)}`;
  return `${plural(locks.waiting, "session")} waited for a lock at ${clock(locks.time)}, the longest for ${duration(locks.longest)}`;
}

function showActions(pool) {
  const access = { off: "Actions are off: the server has no token.", locked: "Actions need it.", allowed: "Accepted." };
  write(byId("access"), access[latest.actions]);
  byId("lock").hidden = !token;
  write(byId("scope"), pool.fleet
    ? `on pool ${pool.name}; overrides, pauses and parameters reach all ${pool.fleet.members} members of the budget`
    : `on pool ${pool.name}, for every worker, on this server only`);
  byId("narrow").hidden = !pool.fleet;
  byId("dials").hidden = !pool.policy && pool.params.length === 0;
  offer(byId("param-names"), pool.params.map(({ name }) => [name, name]));
  for (const control of document.querySelectorAll("main button, main input")) control.disabled = latest.actions === "off";
  for (const name of ["min", "max"]) {
    byId("override").elements[name].placeholder = `now ${Math.round(pool[name] / pool.processes)}`;
  }
}

function offerPools() {
  if (chosenPool === null && latest.pools.length > 0) choosePool(latest.pools[0].name);
  const options = latest.pools.map(({ name }) => [name, name]);
  if (chosenPool !== null && !currentPool()) options.push([chosenPool, `${chosenPool} (not open)`]);
  offer(byId("pool"), options, chosenPool);
  document.body.classList.toggle("no-pool", !currentPool());
}

function showNoPool() {
  const place = byId("worker").value ? " in this worker" : "";
  const message = chosenPool === null ? "No pool is open." : `The pool ${chosenPool} is not open${place}.`;
  showDiagnosis({ level: "warning", message });
  write(byId("scope"), "");
  for (const control of document.querySelectorAll("#override [name], #override button, [data-action]")) control.disabled = true;
  clearTables();
}

function show() {
  if (!latest) return;
  const answering = latest.workers.filter((worker) => worker.state !== "stalled");
  offerPools();
  offer(byId("worker"), [["", `all (${answering.length})`], ...answering.map(({ pid, state }) => [String(pid), workerName(pid, state === "draining")])]);
  const pool = currentPool();
  if (!pool) showNoPool();
  byId("notes").replaceChildren(...notes(pool).map((note) => element("li", {}, note)));
  const report = latest.pools.flatMap(({ actions }) => actions).find(({ number }) => number === awaited);
  if (report) sayAnswer(report);
  byId("threads").parentNode.hidden = latest.worker_pools.length === 0;
  drawTable("threads", latest.worker_pools);
  byId("servers").parentNode.hidden = !pool?.servers;
  drawTable("servers", pool?.servers ?? []);
  if (!pool) return;

  showDiagnosis(pool.diagnosis);
  byId("figures").replaceChildren(...figures(pool));
  updatePlots({ points: histories.get(pool.name) ?? [], decisions: pool.decisions, now: latest.time, span: Number(byId("span").value) });

  write(byId("policy"), describePolicy(pool.policy));
  const next = pool.windows.findIndex((window) => window.state === "upcoming");
  write(byId("window"), pool.windows.slice(0, next < 0 ? undefined : next + 1).map((window) => describeWindow(window, pool.policy)).join(" "));
  byId("window").hidden = pool.windows.length === 0;
  write(byId("listed"), pool.connections.length < pool.total ? `the ${pool.connections.length} held longest, of ${pool.total}` : "");
  for (const name of ["params", "actions", "decisions", "kinds", "keys", "clients", "statements", "connections"]) drawTable(name, pool[name], pool);
  write(byId("lock-waits"), describeLocks(pool.locks));
  drawTable("blockers", pool.locks?.blockers ?? []);
  drawTable("leaks", pool.recent_leaks);
  drawTable("workers", latest.workers.flatMap((worker) =>
    worker.pools.filter(({ name }) => name === pool.name).map((own) => ({ ...own, worker: worker.pid, state: worker.state }))));
  showActions(pool);
}

const eachSecond = ({ seconds = 1, ...point }) => Array.from({ length: seconds }, (_, index) => ({ ...point, time: point.time + index }));

function remember(status) {
  for (const pool of status.pools) pool.history = pool.history.flatMap(eachSecond);
  const kept = (pool) => (histories.get(pool.name) ?? [])
    .filter(({ time }) => time > status.time - HISTORY && time < (pool.history[0]?.time ?? Infinity));
  const earlier = (pool) => [...kept(pool), ...pool.history].filter(({ time }) => time < pool.recent.time);
  histories = new Map(status.pools.map((pool) => [pool.name, [...earlier(pool), pool.recent]]));
  if (!latest && status.pools.every((pool) => pool.history.length < 60)) byId("span").value = "60";
  [latest, heardAt] = [status, Date.now() / 1000];
}

function showContact(problem) {
  document.body.classList.toggle("stale", Boolean(problem));
  byId("lost").hidden = !problem;
  write(byId("contact"), problem ? "No contact" : `Live, ${clock(latest.time)}`);
  if (!problem) return;
  write(byId("lost"), `Lost contact with the server: ${problem}. ${heardAt ? `The figures are from ${clock(heardAt)}. ` : ""}Trying again.`);
  document.title = "⚠ no contact · cistern";
}

async function poll() {
  clearTimeout(timer);
  const [number, started, worker] = [++polls, Date.now(), byId("worker").value];
  const since = histories.size > 0 ? Math.floor(latest.time) - 2 : 0;
  const { code, body } = await request(`status?runs=1&since=${since}${worker && "&worker=" + worker}`, {}, PATIENCE)
    .catch((error) => ({ body: { error: error.name === "TimeoutError" ? "it does not answer" : "it cannot be reached" } }));
  if (number !== polls) return;
  timer = setTimeout(poll, INTERVAL - (Date.now() - started));
  if (code === 401 && token && body.error === WRONG_TOKEN) {
    setToken("");
    say("critical", `Refused: ${body.error}.`);
    poll();
  } else if (code === 404 && worker) {
    byId("worker").value = "";
    changeWorker();
  } else if (body.pools) {
    remember(body);
    show();
    showContact();
  } else {
    showContact(body.error ?? `status ${code}`);
  }
}

function changeWorker() {
  histories = new Map();
  poll();
}

function sayAnswer(report) {
  const done = `${report.summary}, in pool ${report.pool}. ${report.result}.`;
  const missed = report.spared > 0 || report.unseen > 0 || !report.ended ? `${report.result}.` : "what was shown had already ended, or others have joined its connection.";
  say(OUTCOMES[report.state][0], {
    done: `Done: ${done}`,
    incomplete: `Not yet done everywhere: ${done}`,
    no_effect: report.action === "kill" ? `Nothing was killed in pool ${report.pool}: ${missed}` : `No effect: ${done}`,
    failed: `Failed: ${done}`,
  }[report.state]);
  if (report.state === "incomplete") awaited = report.number;
}

// The one in use is given up only for one that the server accepts.
async function tryToken(entered) {
  const { code, body } = await request("status", {}, PATIENCE, entered).catch(() => ({ body: { error: "the server does not answer" } }));
  if (code !== 200) return say("critical", `Refused: ${body.error}.${token ? " The earlier one is still in use." : ""}`);
  setToken(entered);
  byId("outcome").hidden = true;
  poll();
}

async function act(action, pool, fields, question) {
  if (pool === null) return say("critical", "Refused: no pool is open.");
  const narrow = !byId("narrow").hidden && byId("narrow").firstElementChild.checked && !["kill", "reload_policy"].includes(action);
  const body = JSON.stringify({ scope: narrow ? "server" : undefined, ...fields, pool });
  if (question && (token || latest?.actions === "allowed") && !confirm(inOrder(question))) return;
  say("", `Sending to pool ${pool}…`);
  try {
    const answer = await request(action, { method: "POST", body }, ACTION_PATIENCE);
    if (answer.body.state) sayAnswer(answer.body);
    else say("critical", `Refused: ${answer.code === 401 ? "enter the token first" : answer.body.error} (pool ${pool}).`);
    if (answer.code === 401) byId("token").focus();
  } catch {
    say("critical", `No answer came. The list of actions of pool ${pool} will show whether it was taken.`);
  }
  byId("outcome").scrollIntoView({ block: "nearest" });
  poll();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const entered = byId("token").value.trim();
  if (!/^[!-~]+$/.test(entered)) return say("critical", "A token is ASCII, with no space.");
  byId("token").value = "";
  tryToken(entered);
});
byId("lock").addEventListener("click", () => {
  setToken("");
  poll();
});
byId("override").addEventListener("submit", (event) => {
  event.preventDefault();
  act("override", chosenPool, Object.fromEntries(new FormData(event.target)));
});
byId("param").addEventListener("submit", (event) => {
  event.preventDefault();
  act("set_params", chosenPool, Object.fromEntries(new FormData(event.target)));
});
for (const button of document.querySelectorAll("[data-action]")) {
  const action = button.dataset.action;
  button.addEventListener("click", () =>
    act(action, chosenPool, {}, action === "pause" && `Pause the pool ${chosenPool}? Callers wait, and time out, until you resume.`));
}
byId("pool").addEventListener("change", (event) => {
  choosePool(event.target.value);
  show();
});
byId("span").addEventListener("change", show);
byId("worker").addEventListener("change", changeWorker);
poll();
