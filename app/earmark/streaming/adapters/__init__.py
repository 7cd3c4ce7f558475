"""Adapters for telephony systems that open a WebSocket with an API key."""
