const HEADER_BYTES = 44;
const RATE_OFFSET = 24;

/** Encodes `blocks` of 16-bit mono PCM samples as a WAV file. */
export function encodeWav(blocks, sampleRateHz) {
  const byteCount = blocks.reduce((sum, block) => sum + block.byteLength, 0);
  const packUint32 = (...values) => Uint32Array.from(values);
  const packUint16 = (...values) => Uint16Array.from(values);
  const formatChunk = [
    "fmt ",
    packUint32(16),
    packUint16(1, 1),
    packUint32(sampleRateHz, 2 * sampleRateHz),
    packUint16(2, 16),
  ];
  const parts = ["RIFF", packUint32(36 + byteCount), "WAVE", ...formatChunk, "data", packUint32(byteCount), ...blocks];
  return new File(parts, "microphone.wav", { type: "audio/wav" });
}

/** Returns the part of `wav` between two times. `wav` must have the header that `encodeWav` writes. */
export async function sliceWav(wav, startSeconds, endSeconds) {
  const sampleRateHz = new DataView(await wav.slice(0, HEADER_BYTES).arrayBuffer()).getUint32(RATE_OFFSET, true);
  const toOffset = (seconds) => HEADER_BYTES + 2 * Math.round(seconds * sampleRateHz);
  return encodeWav([await wav.slice(toOffset(startSeconds), toOffset(endSeconds)).arrayBuffer()], sampleRateHz);
}
