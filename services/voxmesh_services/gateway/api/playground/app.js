// A client of /v1/realtime. Clicks and events change `state` or `messages`, and `render` shows the state.
import { RATE, Player, context, openMicrophone } from "./audio.js";
import { takePicture } from "./camera.js";
import { Connection, Unauthorized } from "./connection.js";
import { checkFile, filePart } from "./files.js";
import { Messages, element } from "./messages.js";
import { Timeline, now } from "./timeline.js";

const RETRY_MS = 1000;
const CLOSING_SILENCE = btoa("\0".repeat(RATE)); // half a second
const EXPECTED_ERRORS = ["response_cancel_not_active", "item_retrieve_invalid_item_id"];
const IDLE_ERROR = "deadline_exceeded";
const TURN_ENDS = {
  finished: "sounded finished",
  waited: "sounded unfinished, and no more came",
  silence: "ended by silence",
  too_long: "reached the longest turn",
};

const $ = (id) => document.getElementById(id);
const player = new Player(() => render());
const timeline = new Timeline($("timeline"), $("totals"));
const messages = new Messages($("messages"));
const state = {
  // The phase is connecting, connected, reconnecting or locked. `link` is the open Connection.
  connection: { phase: "connecting", link: null, key: sessionStorage.getItem("key") ?? "", takesImages: false },
  // The phase is off, opening or on. `turn` is the message that is being spoken.
  microphone: { phase: "off", close: null, turn: null },
  // `sent` is the last draft, until its reply begins: the mesh may yet refuse its file.
  draft: { file: null, isSending: false, sent: null },
  // `message` is the newest reply. Audio that arrives for it after a stop is dropped.
  reply: { message: null, isOpen: false, isStopped: false },
  problem: "",
};

function render() {
  const { connection, microphone, draft, reply, problem } = state;
  $("state").value = connection.phase === "locked" ? "needs a key" : connection.phase;
  $("unlock").hidden = connection.phase !== "locked";
  $("microphone").ariaPressed = microphone.phase !== "off";
  $("camera").hidden = !connection.takesImages;
  $("attachment").hidden = !draft.file;
  $("file-name").textContent = draft.file?.name ?? "";
  $("send").ariaBusy = draft.isSending;
  let activity = microphone.phase === "on" ? "Listening" : "";
  if (reply.isOpen && !reply.isStopped) activity = "A reply is on its way";
  if (player.isPlaying) activity = "Speaking";
  if (microphone.turn) activity = "Hearing you";
  if ($("activity").value !== activity) $("activity").value = activity;
  if ($("problem").textContent !== problem) $("problem").replaceChildren(...(problem ? [element("p", problem, "error")] : []));
}

const send = (type, fields) => state.connection.link?.send(type, fields);
const note = (text) => messages.add({ role: "note", text });

// The connection

let wake = () => {};
const sleep = (ms) => new Promise((resolve) => {
  wake = resolve;
  if (ms) setTimeout(resolve, ms);
});

async function stayConnected() {
  const { connection } = state;
  while (true) {
    try {
      const link = await Connection.open(connection.key, onEvent);
      onConnected(link);
      await link.closed;
      onDisconnected();
    } catch (error) {
      connection.phase = error instanceof Unauthorized ? "locked" : "reconnecting";
      if (!(error instanceof Unauthorized)) state.problem = `The mesh does not answer (${error.message}). The page keeps trying.`;
      else state.problem = connection.key ? "That API key is wrong." : "Enter this mesh's API key above.";
      render();
      await sleep(error instanceof Unauthorized ? null : RETRY_MS);
    }
    while (document.hidden && state.microphone.phase === "off") await sleep(null); // A hidden page holds no conversation open.
  }
}

function onConnected(link) {
  const { stages, voices } = link.status;
  const takesImages = stages.some((replica) => replica.capabilities?.takes_images);
  Object.assign(state.connection, { phase: "connected", link, takesImages });
  sessionStorage.setItem("key", state.connection.key);
  state.problem = "";
  const chosen = localStorage.getItem("voice");
  $("voice").replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
  const models = new Map(stages.map((replica) => [replica.stage, replica.model]));
  $("models").replaceChildren(...[...models].flatMap(([stage, model]) => [element("dt", stage), element("dd", model)]));
  configure();
  for (const { id, role, text } of messages.history()) {
    const type = role === "user" ? "input_text" : "output_text";
    link.add(id, role, [{ type, text }]).catch(() => {}); // This fails only if the connection is lost, and the next connection resends the history.
  }
  for (const message of messages.all.filter(({ file, heard }) => file && !heard)) {
    messages.update(message, { note: "the model no longer has this file" });
  }
  if (messages.all.length && messages.all.at(-1).role !== "note") note("Connected again. The conversation goes on from the text above.");
  render();
}

function onDisconnected() {
  const { connection, microphone, reply } = state;
  if (reply.isOpen) messages.update(reply.message, { note: "cut off, since the connection was lost" });
  if (microphone.turn) messages.update(microphone.turn, { note: "cut off, since the connection was lost" });
  Object.assign(connection, { phase: "reconnecting", link: null });
  reply.isOpen = false;
  microphone.turn = null;
  render();
}

function configure() {
  const format = { type: "audio/pcm", rate: RATE };
  const input = { format, transcription: {}, turn_detection: { type: "semantic_vad" } };
  const audio = { input, output: { format, voice: $("voice").value } };
  send("session.update", { session: { instructions: $("instructions").value, timeline: true, audio } });
}

// The reply

function stopPlayer() {
  if (!player.isPlaying) return;
  const id = player.item;
  state.reply.isStopped = true;
  send("conversation.item.truncate", { item_id: id, content_index: 0, audio_end_ms: player.stop() });
}

function stopReply() {
  stopPlayer();
  if (!state.reply.isOpen) return;
  state.reply.isStopped = true;
  send("response.cancel");
}

function startClock(at, from) {
  timeline.restart(at);
  $("first-audio").value = "…";
  $("counted-from").textContent = from;
}

function showText({ item_id: id, delta }) {
  const { message } = state.reply;
  state.draft.sent = null;
  messages.update(message, { id, text: message.text + delta });
}

function play({ item_id: id, delta }) {
  if (state.reply.isStopped) return;
  const [wait, seconds] = player.play(id, delta);
  timeline.add("playback", now() + wait, now() + wait + seconds);
  timeline.firstAudio ??= now();
  $("first-audio").value = `${Math.round(1000 * (timeline.firstAudio - timeline.start))} ms`;
}

function endReply({ response }) {
  const { message } = state.reply;
  state.reply.isOpen = false;
  if (response.status === "cancelled") {
    messages.update(message, { spoken: "" });
    if (message.id) send("conversation.item.retrieve", { item_id: message.id });
  } else if (!message.text) {
    messages.remove(message);
  }
  if (!timeline.firstAudio) $("first-audio").value = "–";
}

function onItemDeleted({ item_id: id }) {
  const message = messages.find(id);
  const { draft, reply } = state;
  if (draft.sent?.id === id) {
    stopReply();
    if (reply.isOpen) messages.remove(reply.message);
    messages.remove(message);
    $("text").value = [draft.sent.text, $("text").value].filter(Boolean).join(" ");
    draft.file ??= draft.sent.file;
    draft.sent.isRefused = true;
    state.problem = `${draft.sent.file?.name ?? "The message"} was not taken: ${state.problem}`;
  } else if (message && messages.all.at(-2) === message && reply.message?.spoken === "") {
    messages.remove(message); // The user kept speaking, so the mesh sends the merged turn as a new item.
    messages.remove(reply.message);
  } else if (message) {
    messages.update(message, { forgotten: true });
  }
}

const handlers = {
  "input_audio_buffer.speech_started": ({ item_id: id }) => {
    stopPlayer();
    if (state.draft.file && !state.draft.isSending) handleAction(sendAttachment)();
    state.microphone.turn = messages.add({ id, role: "user" });
  },
  "voxmesh.turn_ended": ({ item_id: id, reason, silence_ms: ms }) => {
    state.microphone.turn = null;
    messages.update(messages.find(id), { note: `${TURN_ENDS[reason]}; ${(ms / 1000).toFixed(1)} s of silence` });
    startClock(now() - ms / 1000, "from the moment you stopped speaking");
  },
  "voxmesh.sound_ignored": ({ reason, transcript }) =>
    note(`${reason === "noise" ? "A sound without words" : `“${transcript}”, an acknowledgement,`} did not stop the reply.`),
  "conversation.item.input_audio_transcription.delta": ({ item_id: id, delta }) => {
    const message = messages.find(id);
    const field = message?.file ? "heard" : "text";
    messages.update(message, { [field]: (message?.[field] ?? "") + delta });
  },
  "conversation.item.input_audio_transcription.completed": ({ item_id: id, transcript }) => {
    if (!transcript) messages.update(messages.find(id), { note: "no words were heard" });
  },
  "conversation.item.truncated": ({ item_id }) => send("conversation.item.retrieve", { item_id }),
  "conversation.item.retrieved": ({ item }) => messages.update(messages.find(item.id), { spoken: item.content[0].transcript ?? "" }),
  "conversation.item.deleted": onItemDeleted,
  "response.created": () => {
    state.reply = { message: messages.add({ role: "assistant" }), isOpen: true, isStopped: false };
    if (!state.draft.sent?.isRefused) return;
    state.draft.sent = null;
    stopReply();
    messages.remove(state.reply.message);
  },
  "response.output_audio_transcript.delta": showText,
  "response.output_text.delta": showText,
  "response.output_audio.delta": play,
  "response.done": endReply,
  "voxmesh.work": ({ stage, seconds }) => timeline.add(stage, now() - seconds, now()),
  error: ({ error }) => {
    const isIdle = error.code === IDLE_ERROR && !state.reply.isOpen;
    if (!(isIdle || EXPECTED_ERRORS.includes(error.code))) state.problem = error.message;
  },
};

function onEvent(event) {
  handlers[event.type]?.(event);
  render();
}

// The microphone

async function turnMicrophoneOn() {
  const microphone = (state.microphone = { phase: "opening", close: null, turn: state.microphone.turn });
  state.problem = "";
  render();
  const isWanted = () => state.microphone === microphone;
  try {
    const close = await openMicrophone((audio, level) => {
      if (isWanted()) send("input_audio_buffer.append", { audio });
      $("microphone").style.setProperty("--level", level);
    });
    if (isWanted()) Object.assign(microphone, { phase: "on", close });
    else close();
  } catch (error) {
    microphone.phase = "off";
    throw error;
  }
}

function turnMicrophoneOff() {
  const { close, turn } = state.microphone;
  close?.();
  state.microphone = { phase: "off", close: null, turn };
  if (turn) send("input_audio_buffer.append", { audio: CLOSING_SILENCE });
  else send("input_audio_buffer.clear");
}

// The draft

async function attach(file) {
  $("file").value = "";
  if (!file) return;
  state.draft.file = file;
  state.problem = "";
  render();
  await checkFile(file, state.connection.takesImages);
}

// An attachment goes ahead of a spoken turn, so that it can be asked about aloud.
async function sendAttachment() {
  const { draft, connection } = state;
  const { file } = draft;
  const message = messages.add({ id: `shown_${Date.now()}`, role: "user", file: file.name });
  draft.file = null;
  try {
    await connection.link.add(message.id, "user", [await filePart(file, connection.takesImages)]);
  } catch (error) {
    messages.remove(message);
    draft.file ??= file;
    throw error;
  }
}

async function submit() {
  const { draft, connection } = state;
  const { file } = draft;
  const typed = $("text").value;
  const text = typed.trim();
  if (draft.isSending || !(text || file)) return;
  if (!connection.link) throw new Error("The page is not connected yet. Your message is kept.");
  context.resume();
  draft.isSending = true;
  render();
  const id = `typed_${Date.now()}`;
  const sentAt = now();
  try {
    const content = [...(file ? [await filePart(file, connection.takesImages)] : []), ...(text ? [{ type: "input_text", text }] : [])];
    await connection.link.add(id, "user", content).catch((error) => {
      throw new Error(`Your message was not sent: ${error.message}.`);
    });
  } finally {
    draft.isSending = false;
  }
  stopReply();
  messages.add({ id, role: "user", text, file: file?.name });
  messages.scrollToEnd();
  if ($("text").value === typed) $("text").value = "";
  Object.assign(draft, { file: null, sent: file && { id, text, file } });
  state.problem = "";
  startClock(sentAt, "from the moment you sent your message");
  send("response.create");
}

// Wraps an event handler, so that its error is shown and the page is rendered afterwards.
const handleAction = (action) => async (event) => {
  event?.preventDefault();
  try {
    await action(event);
  } catch (error) {
    state.problem = error.message;
  }
  render();
};
$("composer").onsubmit = handleAction(submit);
$("unlock").onsubmit = handleAction(() => {
  state.connection.key = $("key").value.trim();
  state.problem = "";
  $("key").value = "";
  wake();
});
$("microphone").onclick = handleAction(({ detail: clicks }) => {
  if (clicks === 2) return; // A double click counts as one click.
  return state.microphone.phase === "off" ? turnMicrophoneOn() : turnMicrophoneOff();
});
$("stop").onclick = handleAction(stopReply);
$("attach").onclick = () => $("file").click();
$("file").onchange = handleAction(() => attach($("file").files[0]));
$("camera").onclick = handleAction(async () => attach(await takePicture($("viewfinder"))));
$("remove").onclick = handleAction(() => {
  state.draft.file = null;
  state.problem = "";
  $("text").focus();
});
$("restart").onclick = handleAction(() => {
  stopReply();
  messages.all.forEach((message) => messages.remove(message));
  state.connection.link?.socket.close();
});
for (const id of ["voice", "instructions"]) {
  $(id).oninput = () => localStorage.setItem(id, $(id).value);
  $(id).onchange = configure;
}
document.onvisibilitychange = () => state.connection.phase === "locked" || wake();
$("instructions").value = localStorage.getItem("instructions") ?? $("instructions").value;
stayConnected();
