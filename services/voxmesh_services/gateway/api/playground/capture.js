// Runs on the audio thread, and posts the microphone's samples as 16-bit PCM.
registerProcessor("capture", class extends AudioWorkletProcessor {
  pcm = new Int16Array(1024);
  filled = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.pcm[this.filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.filled === this.pcm.length) {
        this.port.postMessage(this.pcm);
        this.filled = 0;
      }
    }
    return true;
  }
});
