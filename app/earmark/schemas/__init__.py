"""Pydantic models of requests, responses and messages."""
