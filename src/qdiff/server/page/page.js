// What a user or a model wrote goes into the page only as text, never as markup.
const $ = (selector, root = document) => root.querySelector(selector);
const NEIGHBOURS = 5; // A browser opens six connections to one server.

let messages = [];
let isExact = null; // Unknown until the server has answered.
let stopper = null; // Set while a request runs.

async function call(path, body, signal) {
  const key = $("#key").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.status === 401) {
    $("#settings").open = true;
    $("#key").focus();
    throw new Error("This server needs its API key.");
  }
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

async function connect() {
  const [{ id, qdiff }] = (await (await call("v1/models")).json()).data;
  const numerics = qdiff.emulated ? `${qdiff.numerics} (emulated)` : qdiff.numerics;
  $("#model").textContent = `${id}, under ${numerics}`;
  $("#error").textContent = "";
  isExact = qdiff.numerics.startsWith("exact");
  for (const [name, value] of Object.entries({ ...qdiff.sampling, seed: qdiff.seed })) {
    $(`input[name=${name}]`)?.setAttribute("placeholder", value);
  }
}

// Returns the answer, with the stream as it was sent: `qdiff verify` takes that.
async function complete(request, signal, onText = () => {}) {
  const response = await call("v1/chat/completions", request, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const answer = { content: "", reasoning: "", sent: "" };
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; onText(answer)) {
    answer.sent += piece.value;
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const { error, choices, usage, qdiff } = JSON.parse(line.slice("data: ".length));
      if (error) throw new Error(error.message);
      answer.content += choices[0]?.delta.content ?? "";
      answer.reasoning += choices[0]?.delta.reasoning_content ?? "";
      answer.isCut ||= choices[0]?.finish_reason === "length";
      if (qdiff) Object.assign(answer, { usage, digest: qdiff.digests[0], seed: qdiff.seed });
    }
  }
  if (!answer.digest) throw new Error("The answer broke off. Send the message again.");
  return answer;
}

// Runs one action at a time, which Stop and Escape end.
async function stoppable(action) {
  if (stopper) return;
  const show = (isRunning) => {
    const hadFocus = document.activeElement.matches("#send, #stop");
    [$("#send").hidden, $("#stop").hidden] = [isRunning, !isRunning];
    if (hadFocus) $("#text").focus();
  };
  stopper = new AbortController();
  $("#error").textContent = "";
  show(true);
  try {
    await action(stopper.signal);
  } catch (error) {
    if (!stopper.signal.aborted) $("#error").textContent = error.message;
  } finally {
    stopper.abort();
    stopper = null;
    show(false);
  }
}

function keepingToTheEnd(change) {
  const wasAtTheEnd = innerHeight + scrollY >= document.body.scrollHeight - 60;
  change();
  if (wasAtTheEnd) scrollTo(0, document.body.scrollHeight);
}

function tell(turn, text, kind = "") {
  const result = { textContent: text, className: `result ${kind}` };
  keepingToTheEnd(() => Object.assign($(".result", turn), result));
}

function requestFor(question) {
  const settings = [...new FormData($("#sampling"))].filter(([, value]) => value !== "");
  const system = $("#system").value ? [{ role: "system", content: $("#system").value }] : [];
  return {
    ...Object.fromEntries(settings.map(([name, value]) => [name, Number(value)])),
    messages: [...system, ...messages, question],
    stream: true,
    stream_options: { include_usage: true },
    receipt: isExact,
  };
}

async function send(signal) {
  if (isExact === null) await connect();
  const question = { role: "user", content: $("#text").value };
  const [request, history] = [requestFor(question), messages];
  const turn = $("#turn").content.firstElementChild.cloneNode(true);
  $(".question", turn).textContent = question.content;
  turn.ariaBusy = "true";
  $("#text").value = "";
  $("#chat").append(turn);
  scrollTo(0, document.body.scrollHeight);
  const draw = ({ content, reasoning }) => {
    $(".content", turn).textContent = content;
    $(".reasoning p", turn).textContent = reasoning;
    $(".reasoning", turn).hidden = !reasoning;
  };
  try {
    const answer = await complete(request, signal, (so) => keepingToTheEnd(() => draw(so)));
    keepingToTheEnd(() => showProof(turn, { ...request, seed: answer.seed }, answer));
  } catch (error) {
    if (!signal.aborted) {
      turn.remove();
      $("#text").value ||= question.content;
      throw error;
    }
    tell(turn, "Stopped, so it has no digest.");
  } finally {
    turn.ariaBusy = "false";
  }
  history.push(question, { role: "assistant", content: $(".content", turn).textContent });
}

function showProof(turn, request, answer) {
  const limit = answer.isCut ? ", cut off at the limit" : "";
  $(".digest", turn).textContent = answer.digest;
  $(".counts", turn).textContent =
    `· seed ${answer.seed} · ${answer.usage.completion_tokens} tokens${limit}`;
  $(".proof", turn).hidden = false;
  $(".again", turn).onclick = () => stoppable((signal) => askAgain(turn, request, answer, signal));
  $(".receipt", turn).hidden = !request.receipt;
  $(".receipt", turn).onclick = () => {
    const link = document.createElement("a");
    link.download = `receipt-${answer.digest.slice(0, 8)}.txt`;
    link.href = URL.createObjectURL(new Blob([answer.sent], { type: "text/plain" }));
    link.click();
    URL.revokeObjectURL(link.href);
    tell(turn, `Check it on any machine: qdiff verify ${link.download} -m MODEL`);
  };
}

async function askAgain(turn, request, first, signal) {
  const neighbour = (seed) => ({
    messages: [{ role: "user", content: `Tell a story about the number ${seed}.` }],
    max_tokens: first.usage.completion_tokens + 16,
    ignore_eos: true,
    temperature: 1,
    stream: true,
    seed,
  });
  const beside = `beside ${NEIGHBOURS} other requests`;
  tell(turn, `Asking again ${beside}…`);
  try {
    // Once a neighbour has its status, it has its first token, and so is running.
    const others = [...Array(NEIGHBOURS).keys()].map((seed) =>
      call("v1/chat/completions", neighbour(seed), signal),
    );
    for (const response of await Promise.all(others)) response.text().catch(() => {});
    const { digest, content } = await complete(request, signal);
    if (digest === first.digest && content === first.content) {
      tell(turn, `Nothing changed ${beside}: the same text, and the digest ${digest}.`, "good");
    } else {
      tell(turn, `It changed ${beside}: the digest is now ${digest}.`, "bad");
    }
  } catch (error) {
    tell(turn, "");
    throw error;
  }
}

function tryToConnect() {
  connect().catch((error) => {
    $("#model").textContent = "Not connected";
    $("#error").textContent = error.message;
  });
}

$("#ask").onsubmit = (event) => {
  event.preventDefault();
  if (!$("#sampling").checkValidity()) $("#settings").open = true;
  if ($("#sampling").reportValidity() && $("#text").value.trim()) stoppable(send);
};
$("#text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("#ask").requestSubmit();
  }
};
$("#stop").onclick = () => stopper?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") stopper?.abort();
};
$("#clear").onclick = () => {
  stopper?.abort();
  messages = [];
  for (const turn of document.querySelectorAll("article")) turn.remove();
  $("#text").focus();
};
$("#key").onchange = tryToConnect;
tryToConnect();
