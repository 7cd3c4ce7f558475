# Publishes the AudioSocket port. The protocol is not encrypted, so use loopback or a private address.
services:
  api:
    ports:
      - ${EARMARK_TELEPHONY_ADDRESS:-127.0.0.1}:${EARMARK_AUDIOSOCKET_PORT:?set it in .env}:${EARMARK_AUDIOSOCKET_PORT}
