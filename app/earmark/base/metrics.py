"""Prometheus metrics of one replica. Label values come from fixed sets, never from request data."""

from contextlib import AbstractContextManager
from functools import cache

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
REQUESTS = Counter("earmark_requests", "HTTP requests", ["route", "status"])
REQUEST_SECONDS = Histogram("earmark_request_seconds", "Request latency", ["route"], buckets=LATENCY_BUCKETS_S)
OVERLOAD_REJECTIONS = Counter("earmark_overload_refusals", "Requests rejected due to overload")
QUEUE_DEPTH = Gauge("earmark_queue_depth", "Requests waiting in the executor queue", multiprocess_mode="livesum")
LIVE_CALLS = Gauge("earmark_live_calls", "Streams in progress", multiprocess_mode="livesum")
DECISIONS = Counter("earmark_decisions", "Recognition decisions", ["call", "engine", "decision"])
FRAUD_DETECTIONS = Counter(
    "earmark_fraud_detections", "Requests with a replay, synthetic speech or a watchlist hit", ["call", "check"]
)
BEST_SCORE = Histogram(
    "earmark_best_score", "Top candidate's score", ["call", "engine"], buckets=(1, 2, 3, 4, 5, 6, 8, 10, 15)
)
SPEECH_SECONDS = Histogram("earmark_speech_seconds", "Speech duration", ["call"], buckets=(0.5, 1, 2, 4, 8, 15, 30))


def record_decision_metrics(operation: str, engine: str, decision: str, score: float, speech_seconds: float) -> None:
    DECISIONS.labels(operation, engine, decision).inc()
    BEST_SCORE.labels(operation, engine).observe(max(score, 0))  # rate() requires a monotonic sum
    SPEECH_SECONDS.labels(operation).observe(speech_seconds)


_get_stage_histogram = cache(
    Histogram("earmark_stage_seconds", "Latency by stage", ["stage"], buckets=LATENCY_BUCKETS_S).labels
)


def time_stage(name: str) -> AbstractContextManager[object]:
    return _get_stage_histogram(name).time()
