"""Schemas of the health and status routes."""

from typing import Literal

from pydantic import BaseModel, Field

from earmark.schemas.base import OutputModel


class Alive(OutputModel):
    status: Literal["ok"] = "ok"


class Ready(OutputModel):
    status: Literal["ready"] = "ready"
    engine: str = Field(description="The engine that `auto` selects", examples=["neural"])
    notice: str | None = Field(description="Why the preferred engine is unavailable")


class WorkerState(BaseModel):
    id: str = Field(examples=["3f9c2a71"])
    host: str = Field(examples=["worker-1"])
    alive: bool
    silent_seconds: float = Field(description="Time since the last heartbeat", examples=[4.2])
    trainings: int = Field(description="The number of completed training jobs", examples=[12])
    failures: int = Field(examples=[0])


class TrainingState(BaseModel):
    waiting_groups: int = Field(description="Groups with untrained changes", examples=[0])
    lag_seconds: float = Field(description="The age of the oldest untrained change", examples=[0.0])
    failing_groups: int = Field(description="Groups whose last training failed", examples=[0])
    rebuilding_groups: int = Field(description="Large groups whose models are being replaced", examples=[0])
    rebuild_seconds: float = Field(description="The elapsed time of the oldest rebuild", examples=[0.0])


class GroupTraining(BaseModel):
    group: str = Field(examples=["customers"])
    lag_seconds: float = Field(description="The age of its oldest untrained change", examples=[12.5])
    rebuild_seconds: float | None = Field(description="The elapsed time of its rebuild; null without one")
    error: str | None = Field(description="Why its last training or rebuild failed")


class DeploymentStats(BaseModel):
    groups: int = Field(examples=[1])
    speakers: int = Field(examples=[35])
    training: TrainingState
    workers: list[WorkerState] = Field(description="Workers with a heartbeat in the last hour")


class Latency(BaseModel):
    requests: int = Field(examples=[120])
    failures: int = Field(description="Responses with status 5xx", examples=[0])
    median_ms: float = Field(examples=[14.1])
    p95_ms: float = Field(examples=[22.5])


class QueueState(BaseModel):
    running: int = Field(examples=[1])
    waiting: int = Field(examples=[0])
    limit: int = Field(description="The queue length at which requests are rejected", examples=[100])


class Status(DeploymentStats):
    version: str = Field(examples=["0.1.0"])
    engine: str = Field(description="The engine that `auto` selects", examples=["neural"])
    notice: str | None = Field(description="Why the preferred engine is unavailable")
    database: str = Field(examples=["postgresql"])
    processes: int = Field(description="In this replica; `queue` and `latency` describe the responding process")
    training_groups: list[GroupTraining] = Field(
        description="Up to 50 groups that are failing, waiting or rebuilding, in that order and longest wait first"
    )
    queue: QueueState
    latency: dict[str, Latency] = Field(description="Keyed by route, over the last five minutes or 2,000 requests")
