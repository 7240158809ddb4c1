// The microphone and the player. The mesh sends audio at the context's own rate, so chunks join without a seam.
export const RATE = 48000;
export const context = new AudioContext({ sampleRate: RATE, latencyHint: "interactive" });
const LEAD_SECONDS = 0.04;
const MICROPHONE_PROBLEMS = {
  NotAllowedError: "The browser blocks the microphone for this page. Allow it under the icon at the left of the address bar, and press the microphone again.",
  NotFoundError: "No microphone was found. Plug one in, and press the microphone again.",
  NotReadableError: "The microphone cannot be read. Another program may be using it.",
};

export class Player {
  sources = new Set();
  item = null;

  constructor(onSilent) {
    this.onSilent = onSilent;
  }

  // Returns the seconds until the chunk starts to play, and its duration.
  play(item, base64) {
    const pcm = new Int16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
    if (item !== this.item) Object.assign(this, { item, seconds: 0 });
    const start = this.bufferedSeconds ? this.end : Math.ceil((context.currentTime + LEAD_SECONDS) * RATE) / RATE;
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.onended = () => {
      this.sources.delete(source);
      if (!this.isPlaying) this.onSilent();
    };
    source.start(start);
    this.sources.add(source);
    this.end = start + buffer.duration;
    this.seconds += buffer.duration;
    return [start - context.currentTime, buffer.duration];
  }

  get isPlaying() {
    return this.sources.size > 0;
  }

  get bufferedSeconds() {
    return this.sources.size ? Math.max(0, this.end - context.currentTime) : 0;
  }

  // Returns how many milliseconds of the item were played.
  stop() {
    const played = Math.max(0, this.seconds - this.bufferedSeconds);
    for (const source of this.sources) source.stop();
    this.sources.clear();
    return Math.round(1000 * played);
  }
}

// Returns a function that closes the microphone. `onEnded` is called if the browser takes it away.
export async function openMicrophone(onChunk, onEnded) {
  if (!navigator.mediaDevices) throw new Error("The browser gives the microphone only to localhost and https pages.");
  await Promise.all([context.resume(), context.audioWorklet.addModule(new URL("capture.js", import.meta.url))]);
  const stream = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: true, channelCount: 1 } }).catch((error) => {
    throw new Error(MICROPHONE_PROBLEMS[error.name] ?? `The microphone could not be opened: ${error.message}`);
  });
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0 });
  capture.port.onmessage = ({ data }) => {
    const peak = data.reduce((most, sample) => Math.max(most, sample), 0) / 32768;
    onChunk(btoa(String.fromCharCode(...new Uint8Array(data.buffer))), peak);
  };
  const source = new MediaStreamAudioSourceNode(context, { mediaStream: stream });
  source.connect(capture);
  stream.getAudioTracks()[0].onended = onEnded;
  return () => {
    source.disconnect();
    capture.port.onmessage = null;
    for (const track of stream.getTracks()) track.stop();
  };
}
