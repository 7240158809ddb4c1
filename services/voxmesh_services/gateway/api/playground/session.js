// The connection to the mesh, which the page keeps open, and the session's settings.
import { RATE } from "./audio.js";
import { Connection, Unauthorized } from "./connection.js";
import { element } from "./messages.js";
import { turnMicrophoneOff } from "./microphone.js";
import { $, messages, note, render, send, state } from "./page.js";

const RETRY_MS = 1000;

let resume = () => {};
const sleep = (ms) => new Promise((resolve) => {
  resume = resolve;
  if (ms) setTimeout(resolve, ms);
});
export const wake = () => resume();

export async function stayConnected(onEvent) {
  while (true) {
    try {
      const link = await Connection.open(state.connection.key, onEvent);
      onConnected(link);
      await link.closed;
      onDisconnected();
    } catch (error) {
      onRefused(error);
      await sleep(error instanceof Unauthorized ? null : RETRY_MS);
    }
    while (document.hidden && state.microphone.phase === "off") await sleep(null); // A hidden page holds no conversation open.
  }
}

function onRefused(error) {
  const { connection } = state;
  connection.phase = error instanceof Unauthorized ? "locked" : "reconnecting";
  if (!(error instanceof Unauthorized)) state.problem = `The mesh does not answer (${error.message}). The page keeps trying.`;
  else state.problem = connection.key ? "That API key is wrong." : "Enter this mesh's API key above.";
  if (state.microphone.phase !== "off") {
    turnMicrophoneOff();
    note("The microphone was turned off, since the connection was lost.");
  }
  render();
}

function showModels(stages, takesImages) {
  const models = new Map(stages.map((replica) => [replica.stage, replica.model]));
  const [encoder, thinker] = [models.get("encoder"), models.get("thinker")];
  // A cascade's encoder reports its recogniser, but it encodes pictures with the thinker's vision tower.
  if (takesImages && encoder && encoder !== thinker) models.set("encoder", `speech: ${encoder}\npictures: ${thinker}`);
  $("models").replaceChildren(...[...models].flatMap(([stage, model]) => [element("dt", stage), element("dd", model)]));
}

function onConnected(link) {
  const { stages, voices } = link.status;
  const takesImages = stages.some((replica) => replica.capabilities?.takes_images);
  if (state.connection.phase === "locked") $("text").focus();
  Object.assign(state.connection, { phase: "connected", link, takesImages });
  sessionStorage.setItem("key", state.connection.key);
  state.problem = "";
  const chosen = localStorage.getItem("voice");
  $("voice").replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
  showModels(stages, takesImages);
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
  state.draft.sent = null;
  render();
}

export function configure() {
  const format = { type: "audio/pcm", rate: RATE };
  const input = { format, transcription: {}, turn_detection: { type: "semantic_vad" } };
  const audio = { input, output: { format, voice: $("voice").value } };
  send("session.update", { session: { instructions: $("instructions").value, timeline: true, audio } });
}
