"""API keys, staff sign-in, permissions, rate limits, verification throttling and the audit log."""
