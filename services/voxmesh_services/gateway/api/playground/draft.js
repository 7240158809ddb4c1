// The message that is being written, until the mesh has taken it.
import { context } from "./audio.js";
import { Attachment } from "./files.js";
import { $, messages, note, render, send, state } from "./page.js";
import { startClock, stopReply } from "./reply.js";
import { now } from "./timeline.js";

const { draft, connection } = state;
let numMessages = 0;
const newId = () => `typed_${Date.now()}_${numMessages++}`;
const shownFields = (attachment) => ({ file: attachment?.name, thumbnail: attachment?.thumbnail });

export async function attach(file) {
  $("file").value = "";
  if (!file) return;
  const attachment = (draft.attachment = Attachment.of(file));
  state.problem = "";
  render();
  await attachment.toPart(connection.takesImages).catch((error) => {
    if (draft.attachment === attachment) throw error;
  });
}

export function removeAttachment() {
  if (draft.sending?.attachment === draft.attachment) stopSending();
  draft.attachment = null;
  state.problem = "";
}

// An attachment goes ahead of a spoken turn, so that it can be asked about aloud.
export async function sendAttachment() {
  const { attachment } = draft;
  if (!attachment || draft.sending) return;
  const message = messages.add({ id: newId(), role: "user", ...shownFields(attachment) });
  draft.attachment = null;
  try {
    await connection.link.add(message.id, "user", [await attachment.toPart(connection.takesImages)]);
    messages.update(message, shownFields(attachment));
  } catch (error) {
    messages.remove(message);
    draft.attachment ??= attachment;
    throw error;
  }
}

export async function submit() {
  const { attachment } = draft;
  const typed = $("text").value;
  const text = typed.trim();
  if (draft.sending || !(text || attachment)) return;
  if (!connection.link) throw new Error("The page is not connected yet. Your message is kept.");
  context.resume();
  const sending = (draft.sending = { id: newId(), text, attachment });
  const sentAt = now();
  render();
  if (!(await deliver(sending, connection.link))) return;
  stopReply();
  messages.add({ id: sending.id, role: "user", text, ...shownFields(attachment) });
  messages.scrollToEnd();
  // What was typed or attached meanwhile is the next draft.
  if ($("text").value.startsWith(typed)) $("text").value = $("text").value.slice(typed.length).trimStart();
  if (draft.attachment === attachment) draft.attachment = null;
  if (!draft.attachment) state.problem = "";
  draft.sent = sending;
  startClock(sentAt, "from the moment you sent your message");
  send("response.create");
}

// Resolves to whether the mesh has the message. It does not if the sending was stopped.
async function deliver(sending, link) {
  const { id, text, attachment } = sending;
  const isStopped = () => draft.sending !== sending;
  try {
    const content = attachment ? [await attachment.toPart(connection.takesImages)] : [];
    if (text) content.push({ type: "input_text", text });
    if (isStopped()) return false;
    await link.add(id, "user", content).catch((error) => {
      throw new Error(`Your message was not sent: ${error.message}.`);
    });
    if (isStopped()) link.send("conversation.item.delete", { item_id: id });
    return !isStopped();
  } catch (error) {
    if (isStopped()) return false;
    throw error;
  } finally {
    if (!isStopped()) draft.sending = null;
  }
}

export function stopSending() {
  draft.sending = null;
}

// The mesh has refused the message that was sent, for the reason in `state.problem`. It becomes the draft again.
export function takeBack() {
  const { id, text, attachment } = draft.sent;
  draft.sent.isRefused = true;
  messages.remove(messages.find(id));
  $("text").value = [text, $("text").value].filter(Boolean).join(" ");
  draft.attachment ??= attachment;
  state.problem = `${attachment?.name ?? "The message"} was not taken: ${state.problem}`;
}

export function saveDraft() {
  const { attachment } = draft;
  const text = $("text").value;
  sessionStorage.setItem("draft", JSON.stringify({ text, attachment: attachment && { name: attachment.name } }));
  try {
    sessionStorage.setItem("draft", JSON.stringify({ text, attachment }));
  } catch {} // The file is over the browser's quota, so only its name is kept.
}

export function restoreDraft() {
  const { text = "", attachment } = JSON.parse(sessionStorage.getItem("draft")) ?? {};
  $("text").value = text;
  if (attachment?.url) draft.attachment = Object.assign(new Attachment(), attachment);
  else if (attachment) note(`${attachment.name} could not be kept over the reload. Attach it again.`);
}
