// The choice of a side of a stereo call, which is asked only for audio that needs it.

import { h } from "../dom.js";

const SIDE_NAMES = ["the left side", "the right side"];

export const describeChannel = (channel) => SIDE_NAMES[channel] ?? `channel ${channel + 1}`;

/** Returns the channels that an `ambiguous_channel` error offers. */
export function getOfferedChannels(error) {
  const channels = [...error.detail.matchAll(/`channel=(\d+)`/g)].map((match) => Number(match[1]));
  return channels.length ? channels : [0, 1];
}

export const renderChannelButtons = (channels, onChoose) =>
  h(
    "div.actions",
    channels.map((channel) =>
      h("button", { type: "button", onclick: () => onChoose(channel) }, `Use ${describeChannel(channel)}`),
    ),
  );
