"""Schemas of `GET /v1/methods`."""

from typing import Any

from pydantic import BaseModel, Field


class ClassifierInfo(BaseModel):
    parameters: dict[str, Any] = Field(description="JSON Schema of each parameter")
    paper: dict[str, Any] = Field(description="The parameters that `preset: paper` sets")
    max_speakers: int | None
    needs_passphrase: bool


class Methods(BaseModel):
    classifiers: dict[str, ClassifierInfo]
    features: dict[str, dict[str, Any]] = Field(description="JSON Schema of each front end's parameters")
