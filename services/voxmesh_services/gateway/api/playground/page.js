// What the page's modules share. Clicks and events change `state` or `messages`, and `render` shows the state.
import { Player } from "./audio.js";
import { Messages, element } from "./messages.js";
import { Timeline } from "./timeline.js";

export const $ = (id) => document.getElementById(id);
export const player = new Player(() => render());
export const timeline = new Timeline($("timeline"), $("totals"));
export const messages = new Messages($("messages"));
export const state = {
  // The phase is connecting, connected, reconnecting or locked. `link` is the open Connection.
  connection: { phase: "connecting", link: null, key: sessionStorage.getItem("key") ?? "", takesImages: false },
  // The phase is off, opening or on. `turn` is the message that is being spoken.
  microphone: { phase: "off", close: null, turn: null },
  // `sending` is the message on its way. It is then `sent` until its reply begins, since the mesh may yet refuse it.
  draft: { attachment: null, sending: null, sent: null },
  // `message` is the newest reply. Audio that arrives for it after a stop is dropped.
  reply: { message: null, isOpen: false, isStopped: false },
  problem: "",
};

export const send = (type, fields) => state.connection.link?.send(type, fields);
export const note = (text) => messages.add({ role: "note", text });

function activity() {
  const { connection, microphone, draft, reply } = state;
  if (draft.sending) return "Sending…";
  if (microphone.turn) return "Hearing you";
  if (player.isPlaying) return "Speaking";
  if (reply.isOpen && !reply.isStopped) return "A reply is on its way";
  return microphone.phase === "on" && connection.link ? "Listening" : "";
}

export function render() {
  const { connection, microphone, draft, problem } = state;
  $("state").value = connection.phase === "locked" ? "needs a key" : connection.phase;
  $("unlock").hidden = connection.phase !== "locked";
  $("microphone").ariaPressed = microphone.phase !== "off";
  $("camera").hidden = !connection.takesImages;
  $("attachment").hidden = !draft.attachment;
  $("file-name").textContent = draft.attachment?.name ?? "";
  const thumbnail = draft.attachment?.thumbnail;
  $("thumbnail").hidden = !thumbnail;
  if (thumbnail && $("thumbnail").src !== thumbnail) $("thumbnail").src = thumbnail;
  $("send").ariaBusy = Boolean(draft.sending);
  if ($("activity").value !== activity()) $("activity").value = activity();
  if ($("problem").textContent !== problem) $("problem").replaceChildren(...(problem ? [element("p", problem, "error")] : []));
}

// Wraps an event handler, so that its error is shown and the page is rendered afterwards.
export const handleAction = (action) => async (event) => {
  event?.preventDefault();
  try {
    await action(event);
  } catch (error) {
    state.problem = error.message;
  }
  render();
};
