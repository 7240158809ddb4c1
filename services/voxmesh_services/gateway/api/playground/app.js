// A client of /v1/realtime. Whatever a user or a model wrote enters the page as text, never as markup.
import { RATE, Player, context, openMicrophone } from "./audio.js";
import { Timeline, now } from "./timeline.js";

const SILENCE_MS = 500, MAX_FILE_BYTES = 30 * 2 ** 20;
const $ = (id) => document.getElementById(id);
const player = new Player(), timeline = new Timeline($("timeline")), bubbles = new Map();
let socket, connecting, closeMicrophone, replying = false, silenced = null;

function bubble(id, role, text) {
  if (!bubbles.has(id)) bubbles.set(id, $("messages").appendChild(document.createElement("li")));
  const element = bubbles.get(id);
  element.classList.add(role);
  element.append(text);
  $("messages").scrollTop = $("messages").scrollHeight;
  return element;
}
const complain = (error) => bubble(Symbol(), "error", error.message);
const send = (type, fields) => socket?.readyState === WebSocket.OPEN && socket.send(JSON.stringify({ type, ...fields }));

function configure() {
  const format = { type: "audio/pcm", rate: RATE };
  const input = { format, transcription: {}, turn_detection: { silence_duration_ms: SILENCE_MS } };
  const audio = { input, output: { format, voice: $("voice").value } };
  send("session.update", { session: { instructions: $("instructions").value, timeline: true, audio } });
}

function interrupt() {
  if (!player.left) return;
  silenced = player.item;
  send("conversation.item.truncate", { item_id: silenced, content_index: 0, audio_end_ms: player.stop() });
}

function stop() {
  interrupt();
  if (replying) send("response.cancel");
}

function startTurn(at, from) {
  timeline.restart(at);
  $("first-audio").value = "…";
  $("counted-from").textContent = from;
}

const showText = (event) => event.item_id !== silenced && bubble(event.item_id, "assistant", event.delta);
const handlers = {
  "input_audio_buffer.speech_started": (event) => {
    interrupt();
    bubble(event.item_id, "user", "");
  },
  "input_audio_buffer.speech_stopped": () => startTurn(now() - SILENCE_MS / 1000, "from the moment you stopped speaking"),
  "conversation.item.input_audio_transcription.completed": (event) => bubble(event.item_id, "user", event.transcript),
  "conversation.item.truncated": (event) => send("conversation.item.retrieve", { item_id: event.item_id }),
  "conversation.item.retrieved": ({ item }) => (bubble(item.id, "cut", "").textContent = item.content[0].transcript),
  "response.created": () => (replying = true),
  "response.done": () => (replying = false),
  "response.output_audio_transcript.delta": showText,
  "response.output_text.delta": showText,
  "response.output_audio.delta": (event) => {
    if (event.item_id === silenced) return;
    const [wait, seconds] = player.play(event.item_id, event.delta);
    timeline.add("playback", now() + wait, now() + wait + seconds);
    timeline.firstAudio ??= now();
    $("first-audio").value = `${Math.round(1000 * (timeline.firstAudio - timeline.start))} ms`;
  },
  "voxmesh.work": (event) => timeline.add(event.stage, now() - event.seconds, now()),
  error: ({ error }) => error.code !== "response_cancel_not_active" && complain(error),
};

async function open() {
  const key = $("key").value.trim();
  const response = await fetch("v1/status", { headers: { Authorization: `Bearer ${key}` } });
  $("unlock").hidden = response.status !== 401;
  const status = await response.json();
  if (!response.ok) throw new Error(response.status === 401 ? "Enter this mesh's API key above." : status.error.message);
  const chosen = $("voice").value, models = new Map(status.stages.map((own) => [own.stage, own.model]));
  $("voice").replaceChildren(...status.voices.map((name) => new Option(name, name, false, name === chosen)));
  const cell = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  $("models").replaceChildren(...[...models].flatMap(([stage, model]) => [cell("dt", stage), cell("dd", model)]));

  const protocols = ["realtime", ...(key ? [`openai-insecure-api-key.${key}`] : [])];
  socket = new WebSocket(new URL("v1/realtime", location).href.replace(/^http/, "ws"), protocols);
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    handlers[event.type]?.(event);
  };
  await new Promise((resolve, reject) => {
    socket.onopen = resolve;
    socket.onclose = () => reject(new Error("The mesh refused the conversation: it is loading or full."));
  });
  socket.onclose = () => {
    connecting = null;
    replying = false;
    $("state").value = "disconnected; the next message starts a new conversation";
    if (closeMicrophone) toggleMicrophone();
  };
  $("state").value = "connected";
  configure();
}

function connect() {
  return (connecting ??= open().catch((error) => {
    connecting = null;
    $("state").value = "not connected";
    throw error;
  }));
}

async function toggleMicrophone() {
  if (closeMicrophone) {
    closeMicrophone = void closeMicrophone();
    send("input_audio_buffer.append", { audio: btoa("\0".repeat(2 * RATE)) }); // silence ends an open turn
  } else {
    await Promise.all([context.resume(), connect()]);
    closeMicrophone = await openMicrophone((audio, level) => {
      send("input_audio_buffer.append", { audio });
      $("microphone").style.setProperty("--level", level);
    });
  }
  $("microphone").ariaPressed = Boolean(closeMicrophone);
}

async function filePart(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over the limit of 30 MiB.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }));
  // Browsers call every .webm file a video, though many hold only sound.
  const video = Object.assign(document.createElement("video"), { preload: "metadata", src: URL.createObjectURL(file) });
  await new Promise((done) => (video.onloadedmetadata = video.onerror = done));
  URL.revokeObjectURL(video.src);
  const moves = video.videoWidth || (video.error && file.type.startsWith("video/"));
  return { type: "input_file", kind: file.type.startsWith("image/") ? "image" : moves ? "video" : "audio", file_url: reader.result };
}

async function submit() {
  const [file] = $("file").files, text = $("text").value.trim();
  if (!text && !file) return;
  context.resume();
  await connect();
  const content = [...(file ? [await filePart(file)] : []), ...(text ? [{ type: "input_text", text }] : [])];
  const id = `typed_${bubbles.size}`;
  stop();
  bubble(id, "user", file ? `[${file.name}] ${text}\n` : text);
  $("composer").reset();
  $("attach").textContent = "Attach";
  startTurn(now(), "from the moment you sent your message");
  send("conversation.item.create", { item: { id, type: "message", role: "user", content } });
  send("response.create");
}

const act = (action) => (event) => {
  event.preventDefault();
  action().catch(complain);
};
$("composer").onsubmit = act(submit);
$("unlock").onsubmit = act(connect);
$("microphone").onclick = act(toggleMicrophone);
$("stop").onclick = stop;
$("attach").onclick = () => $("file").click();
$("file").onchange = () => ($("attach").textContent = $("file").files[0]?.name ?? "Attach");
$("voice").onchange = $("instructions").onchange = configure;
connect().catch(complain);
