// A client of /v1/realtime. This file connects the page's controls to the modules that do the work.
import { takePicture } from "./camera.js";
import { attach, removeAttachment, restoreDraft, saveDraft, stopSending, submit } from "./draft.js";
import { onEvent } from "./events.js";
import { turnMicrophoneOff, turnMicrophoneOn } from "./microphone.js";
import { $, handleAction, messages, render, state } from "./page.js";
import { clearClock, markReplyAsCut, stopReply } from "./reply.js";
import { configure, stayConnected, wake } from "./session.js";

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
$("stop").onclick = handleAction(() => {
  stopSending();
  stopReply();
});
$("attach").onclick = () => $("file").click();
$("file").onchange = handleAction(() => attach($("file").files[0]));
$("camera").onclick = handleAction(async () => attach(await takePicture($("viewfinder"))));
$("remove").onclick = handleAction(() => {
  removeAttachment();
  $("text").focus();
});
$("restart").onclick = handleAction(() => {
  stopSending();
  stopReply();
  state.draft.attachment = null;
  if (state.connection.link) state.problem = "";
  clearClock();
  messages.all.forEach((message) => messages.remove(message));
  state.connection.link?.socket.close();
});
for (const id of ["voice", "instructions"]) {
  $(id).oninput = () => {
    localStorage.setItem(id, $(id).value);
    configure();
  };
}
document.onvisibilitychange = () => state.connection.phase === "locked" || wake();
window.onpagehide = () => {
  markReplyAsCut();
  sessionStorage.removeItem("draft"); // The messages come first when storage is short.
  messages.save();
  saveDraft();
};

$("instructions").value = localStorage.getItem("instructions") ?? $("instructions").value;
restoreDraft();
render();
stayConnected(onEvent);
