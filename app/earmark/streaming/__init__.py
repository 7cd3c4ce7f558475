"""Live calls: sessions, telephony adapters and webhooks."""
