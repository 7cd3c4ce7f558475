// The browser's speech enhancement distorts the features that discriminate between speakers.
const RAW_AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };

const ERROR_MESSAGES = {
  NotAllowedError: "The microphone is blocked. Allow it in the browser's settings for this site, or use a file.",
  NotFoundError: "No microphone was found. Connect one, or use a file.",
  NotReadableError: "The microphone cannot be opened. Another program may be using it.",
};

/** Opens the microphone. `startCapture` passes blocks of 16-bit mono samples to `onBlock` until `close` is called. */
export async function openMicrophone() {
  if (!isSecureContext) throw new Error("Browsers allow the microphone only over HTTPS or on localhost. Use a file.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: RAW_AUDIO_CONSTRAINTS }).catch((error) => {
    throw new Error(ERROR_MESSAGES[error.name] ?? error.message);
  });
  const [track] = stream.getTracks();
  const audioContext = new AudioContext();
  const close = () => {
    track.stop();
    audioContext.close();
  };
  await audioContext.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url)).catch((error) => {
    close();
    throw error;
  });

  function startCapture(onBlock, onDisconnect) {
    const nodeOptions = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
    const captureNode = new AudioWorkletNode(audioContext, "capture", nodeOptions);
    captureNode.port.onmessage = ({ data }) => track.readyState === "live" && onBlock(data);
    track.onended = onDisconnect;
    audioContext.createMediaStreamSource(stream).connect(captureNode);
    audioContext.resume();
  }
  return { sampleRateHz: audioContext.sampleRate, startCapture, close };
}
