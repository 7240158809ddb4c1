// The reply: its text, its audio, and the time that it took.
import { $, messages, player, send, state, timeline } from "./page.js";
import { now } from "./timeline.js";

export function stopPlayer() {
  if (!player.isPlaying) return;
  const id = player.item;
  state.reply.isStopped = true;
  send("conversation.item.truncate", { item_id: id, content_index: 0, audio_end_ms: player.stop() });
}

export function stopReply() {
  stopPlayer();
  if (!state.reply.isOpen) return;
  state.reply.isStopped = true;
  send("response.cancel");
}

export function startClock(at, from) {
  timeline.restart(at);
  $("first-audio").value = "…";
  $("counted-from").textContent = from;
}

export function clearClock() {
  timeline.restart(0);
  $("first-audio").value = "–";
  $("counted-from").textContent = "from the end of your turn";
}

export function beginReply() {
  state.reply = { message: messages.add({ role: "assistant" }), isOpen: true, isStopped: false };
}

export function showText({ item_id: id, delta }) {
  const { message } = state.reply;
  if (state.draft.sent?.hasReply) state.draft.sent = null;
  messages.update(message, { id, text: message.text + delta });
}

export function play({ item_id: id, delta }) {
  if (state.reply.isStopped) return;
  const [wait, seconds] = player.play(id, delta);
  timeline.add("playback", now() + wait, now() + wait + seconds);
  timeline.firstAudio ??= now();
  $("first-audio").value = `${Math.round(1000 * (timeline.firstAudio - timeline.start))} ms`;
}

export function endReply({ response }) {
  const { message } = state.reply;
  state.reply.isOpen = false;
  if (response.status === "cancelled") {
    messages.update(message, { spoken: "" });
    if (message.id) send("conversation.item.retrieve", { item_id: message.id });
  } else if (response.skipped) {
    messages.update(message, { skipped: response.skipped.map(({ text }) => text).join("").trim() });
  } else if (!message.text) {
    messages.remove(message);
  }
  if (!timeline.firstAudio) $("first-audio").value = "–";
}

// The page is about to close. A reply that is still being written or spoken must not come back looking complete.
export function markReplyAsCut() {
  if (state.reply.isOpen || player.isPlaying) messages.update(state.reply.message, { note: "cut off, since the page was reloaded" });
}
