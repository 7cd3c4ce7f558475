// Runs on the audio thread and posts microphone input in blocks of BLOCK_SIZE 16-bit samples.

const BLOCK_SIZE = 2048;

class CaptureProcessor extends AudioWorkletProcessor {
  block = new Int16Array(BLOCK_SIZE);
  sampleCount = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.block[this.sampleCount++] = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
      if (this.sampleCount === BLOCK_SIZE) {
        this.port.postMessage(this.block);
        this.sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
