import {chatWith} from "./chat.js";
import {showReport, showVerdict} from "./dashboard.js";
import {byId, call, pause} from "./dom.js";

const [key, model] = ["key", "model"].map(byId);
let cards = [];
let isLimited = false;
model.onchange = () => chatWith(cards[model.selectedIndex], isLimited);

async function refresh() {
  if (cards.length === 0) {
    const listing = await call("v1/models");
    isLimited = listing.headers.has("x-miser-rate-limited");
    cards = (await listing.json()).data;
    model.replaceChildren(...cards.map(card => new Option(card.id, card.id)));
    model.selectedIndex = Math.max(cards.findIndex(card => card.task === "generate"), 0);
    model.onchange();
  }
  showReport(await (await call(`miser/diagnosis/${encodeURIComponent(model.value)}`)).json());
}

for (;; await pause(1000)) {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status !== 401) {
      showVerdict(error.status === 503 ? "Loading the model…" : error.status ? error.message : "The server does not answer.");
      cards = error.status === 404 ? [] : cards;
      continue;
    }
    showVerdict(key.value ? "That API key is wrong." : "Enter an API key.");
    key.hidden = false;
    await new Promise(resolve => key.addEventListener("change", resolve, {once: true}));
  }
}
