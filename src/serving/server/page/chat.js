import {bar, byId, call, duration, element} from "./dom.js";

const [log, form, input, send, retry] = ["log", "form", "input", "send", "retry"].map(byId);
let turns = [];      // {question, answer, view}
let running = null;  // the AbortController of the reply being read
let model = null;    // null while the chosen one cannot chat

// What is being typed is prefilled, so that little is left to do when it is sent.
const TYPING_PAUSE_MS = 150;
const ahead = {allowed: false, timer: null, request: null, done: null, refused: null};

function waterfall({timings: t, served_by: by}) {
  const rate = t.predicted_n > 1 && t.predicted_ms > 0 ? `, ${((t.predicted_n - 1) * 1000 / t.predicted_ms).toFixed(0)} tokens/s` : "";
  const view = element("div", "waterfall");
  let start = 0;
  for (const [name, ms] of [["tokenize", t.tokenize_ms], ["queue", t.queue_ms], ["upstream", t.upstream_ms],
    ["prefill", t.prompt_ms], ["decode", t.predicted_ms]]) {
    if (ms == null) continue;
    view.append(element("span", "", name), bar(ms / t.total_ms, start / t.total_ms), element("span", "", duration(ms)));
    start += ms;
  }
  view.append(element("p", "", `First token in ${duration(t.ttft_ms)}, all in ${duration(t.total_ms)}. ` +
    `Read ${t.prompt_n} tokens, with ${t.cache_n} more cached. Wrote ${t.predicted_n}${rate}.` +
    (by ? ` Served by ${by.pool} at ${by.worker}.` : "")));
  return view;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "";;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("The reply was cut off.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event.startsWith(":")) continue;  // a keep-alive
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

function keepInView(change) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (following) log.scrollTop = log.scrollHeight;
}

function messagesUpTo(turn) {
  const earlier = turns.filter(each => each !== turn && each.answer);
  const messages = earlier.flatMap(each => [{role: "user", content: each.question}, {role: "assistant", content: each.answer}]);
  return [...messages, {role: "user", content: turn.question}];
}

// One request at a time. A failure is not shown, since sending the message will show it.
async function prefillAhead() {
  if (!ahead.allowed || ahead.request || running || !input.value.trim()) return;
  const body = JSON.stringify({model, messages: messagesUpTo({question: input.value}), max_tokens: 0});
  const typed = input.value;
  if (body === ahead.done || (ahead.refused && typed.startsWith(ahead.refused))) return;
  const {signal} = ahead.request = new AbortController();
  const refusal = await call("v1/chat/completions", {method: "POST", body, signal}).then(reply => reply.text()).catch(error => error);
  ahead.refused = refusal.status === 400 ? typed : null;  // it is too long, and more text will not help
  Object.assign(ahead, {request: null, done: body});
  if (!signal.aborted) prefillAhead();
}

async function answer(turn) {
  clearTimeout(ahead.timer);
  ahead.request?.abort();
  ahead.refused = null;
  const messages = messagesUpTo(turn);
  const [thoughts, text] = [element("p", ""), element("p", "assistant")];
  const reasoning = Object.assign(element("details", "", element("summary", "", "Reasoning"), thoughts), {hidden: true});
  turn.view.replaceChildren(reasoning, text);
  log.scrollTop = log.scrollHeight;
  const {signal} = running = new AbortController();
  showState();
  try {
    const body = JSON.stringify({model, messages, stream: true});
    for await (const chunk of chunks(await call("v1/chat/completions", {method: "POST", body, signal}))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const {delta} = chunk.choices[0];
      keepInView(() => {
        thoughts.append(delta.reasoning_content ?? delta.reasoning ?? "");
        reasoning.hidden = !thoughts.textContent;
        text.append(delta.content);
        if (chunk.timings) turn.view.append(waterfall(chunk));
      });
    }
  } catch (error) {
    keepInView(() => turn.view.append(signal.aborted ? element("p", "note", "Stopped.") : element("p", "error", error.message)));
  }
  turn.answer = text.textContent;
  running = null;
  showState();
  prefillAhead();
}

function showState() {
  send.textContent = running ? "Stop" : "Send";
  send.disabled = !running && !model;
  retry.disabled = Boolean(running) || !model || turns.length === 0;
}

export function chatWith(card, isLimited) {
  model = card.task === "generate" ? card.id : null;
  // An upstream may charge for it, and is not to see what is never sent.
  ahead.allowed = Boolean(model) && !card.upstream && !isLimited;
  input.placeholder = model ? "Ask something" : "This model does not chat";
  showState();
}

form.onsubmit = event => {
  event.preventDefault();
  if (running) return running.abort();
  if (!input.value.trim()) return;
  const turn = {question: input.value, view: element("div", "")};
  input.value = "";
  turns.push(turn);
  log.append(element("p", "user", turn.question), turn.view);
  answer(turn);
};
input.onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running && model) form.requestSubmit();
};
input.oninput = () => {
  clearTimeout(ahead.timer);
  ahead.timer = setTimeout(prefillAhead, TYPING_PAUSE_MS);
};
retry.onclick = () => answer(turns.at(-1));
byId("clear").onclick = () => {
  running?.abort();
  turns = [];
  log.replaceChildren();
  showState();
};
