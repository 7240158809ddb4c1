// The microphone's button.
import { RATE, openMicrophone } from "./audio.js";
import { $, render, send, state } from "./page.js";

const CLOSING_SILENCE = btoa("\0".repeat(RATE)); // half a second

export async function turnMicrophoneOn() {
  if (!state.connection.link) {
    const why = state.connection.phase === "locked" ? "you enter this mesh's API key above" : "the page is connected";
    throw new Error(`The microphone stays off until ${why}.`);
  }
  const microphone = (state.microphone = { phase: "opening", close: null, turn: state.microphone.turn });
  state.problem = "";
  render();
  const isWanted = () => state.microphone === microphone;
  const onChunk = (audio, level) => {
    if (isWanted()) send("input_audio_buffer.append", { audio });
    $("microphone").style.setProperty("--level", level);
  };
  const onEnded = () => {
    turnMicrophoneOff();
    state.problem = "The microphone is off: its permission was withdrawn, or it was unplugged. Press it to try again.";
    render();
  };
  try {
    const close = await openMicrophone(onChunk, onEnded);
    if (isWanted()) Object.assign(microphone, { phase: "on", close });
    else close();
  } catch (error) {
    microphone.phase = "off";
    throw error;
  }
}

export function turnMicrophoneOff() {
  const { close, turn } = state.microphone;
  close?.();
  state.microphone = { phase: "off", close: null, turn };
  if (turn) send("input_audio_buffer.append", { audio: CLOSING_SILENCE });
  else send("input_audio_buffer.clear");
}
