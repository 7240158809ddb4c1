// What each of the mesh's events does to the page.
import { sendAttachment, takeBack } from "./draft.js";
import { handleAction, messages, note, render, send, state, timeline } from "./page.js";
import { beginReply, endReply, play, showText, startClock, stopPlayer, stopReply } from "./reply.js";
import { now } from "./timeline.js";

const EXPECTED_ERRORS = ["response_cancel_not_active", "item_retrieve_invalid_item_id"];
const IDLE_ERROR = "deadline_exceeded";
const TURN_ENDS = {
  finished: "sounded finished",
  waited: "sounded unfinished, and no more came",
  silence: "ended by silence",
  too_long: "reached the longest turn",
};

function onItemDeleted({ item_id: id }) {
  const message = messages.find(id);
  const { draft, reply } = state;
  if (draft.sent?.id === id) {
    stopReply();
    if (reply.isOpen) messages.remove(reply.message);
    takeBack();
  } else if (message && messages.all.at(-2) === message && reply.message?.spoken === "") {
    messages.remove(message); // The user kept speaking, so the mesh sends the merged turn as a new item.
    messages.remove(reply.message);
  } else if (message) {
    messages.update(message, { forgotten: true });
  }
}

// A message that the model cannot take, such as one that is too long, would also spoil every later reply.
function withdrawIfRefused({ response }) {
  const { sent } = state.draft;
  if (!sent?.hasReply) return;
  if (!sent.isRefused && response.status_details?.error?.code === "invalid_argument") {
    send("conversation.item.delete", { item_id: sent.id });
    takeBack();
  }
  state.draft.sent = null;
}

const handlers = {
  "input_audio_buffer.speech_started": ({ item_id: id }) => {
    stopPlayer();
    handleAction(sendAttachment)();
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
    beginReply();
    const { sent } = state.draft;
    if (sent) sent.hasReply = true;
    if (!sent?.isRefused) return;
    stopReply();
    messages.remove(state.reply.message);
  },
  "response.output_audio_transcript.delta": showText,
  "response.output_text.delta": showText,
  "response.output_audio.delta": play,
  "response.done": (event) => {
    endReply(event);
    withdrawIfRefused(event);
  },
  "voxmesh.work": ({ stage, seconds }) => timeline.add(stage, now() - seconds, now()),
  error: ({ error }) => {
    const isIdle = error.code === IDLE_ERROR && !state.reply.isOpen;
    if (!(isIdle || EXPECTED_ERRORS.includes(error.code))) state.problem = error.message;
  },
};

export function onEvent(event) {
  handlers[event.type]?.(event);
  render();
}
