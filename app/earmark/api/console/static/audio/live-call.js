import { ApiError, buildPath, buildUrl, postJson } from "../api.js";

/**
 * Opens a streaming identification, or a verification of `speaker`.
 * It uses a token, since browsers cannot set headers on a WebSocket.
 */
export async function openLiveCall(group, speaker, sampleRateHz, onInterimResult) {
  const { token } = await postJson(buildPath`groups/${group}/calls`, { speaker });
  const url = buildUrl("calls/stream", { encoding: "s16le", sample_rate: sampleRateHz });
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url);
  await new Promise((resolve, reject) => {
    socket.onopen = resolve;
    socket.onerror = () => reject(new Error("The live connection failed. A proxy may be blocking WebSockets."));
  });
  socket.send(JSON.stringify({ event: "start", token }));

  const finalResult = new Promise((resolve, reject) => {
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (message.event === "error") reject(new ApiError(message));
      else if (message.ended_by) resolve(message);
      else onInterimResult(message);
    };
    socket.onclose = () => reject(new ApiError({ status: 408, detail: "The live connection was lost." }));
  });
  const sendFrame = (frame) => socket.readyState === WebSocket.OPEN && socket.send(frame);
  return { sendFrame, endCall: () => sendFrame(JSON.stringify({ event: "end" })), finalResult };
}
