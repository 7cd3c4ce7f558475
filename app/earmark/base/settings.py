"""Configuration, from EARMARK_* environment variables."""

import sys
from pathlib import Path
from typing import Literal

import loky
from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from earmark.base.errors import StartupError

MAX_DEFAULT_PROCESSES = 8  # each process caches the speaker models of the groups that it serves


def _get_default_process_count(core_count: int) -> int:
    """Use several processes on Linux only: elsewhere, forking after the libraries are loaded is unsafe."""
    return min(core_count, MAX_DEFAULT_PROCESSES) if sys.platform == "linux" and core_count > 2 else 1


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EARMARK_", env_ignore_empty=True, hide_input_in_errors=True)

    data_dir: Path = Field(default_factory=lambda: user_data_path("earmark"))
    models_dir: Path = Field(default_factory=lambda settings: settings["data_dir"] / "models")
    database_url: SecretStr | None = None
    api_key: SecretStr | None = None
    encryption_key: SecretStr | None = None
    embedding_model: str | None = None
    builtin_weights: Path | None = None
    synthetic_speech: Literal["refuse", "flag", "off"] = "refuse"  # for groups that have not set their own
    synthetic_detector: Path | None = None
    answer_record_days: float = Field(default=30, gt=0, le=3650)
    admin_calls_per_minute: int | None = Field(default=None, ge=1)
    cores: int = Field(default_factory=loky.cpu_count, ge=1)  # honors the affinity and a container's CPU quota
    processes: int = Field(default_factory=lambda settings: _get_default_process_count(settings["cores"]), ge=1)
    queue_limit: int = Field(default=100, ge=1)
    log_level: Literal["info", "warning", "error"] = "info"
    audiosocket_host: str = "127.0.0.1"
    audiosocket_port: int | None = Field(default=None, ge=1, le=65535)
    telephony_adapters: str = ""  # comma-separated names; `streaming.adapters` validates them at start-up
    audiohook_client_secret: SecretStr | None = None
    live_idle_seconds: float = Field(default=300, gt=0)
    max_live_calls: int = Field(default=100, ge=0)

    @field_validator("data_dir", "models_dir", "builtin_weights", "synthetic_detector")
    @classmethod
    def _expand_path(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @field_validator("database_url")
    @classmethod
    def _validate_postgres_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("postgres://", "postgresql://", "postgresql+psycopg://")):
            raise ValueError("must start with postgresql://; leave it unset for SQLite")
        if url:
            try:
                make_url(url.get_secret_value())
            except ArgumentError, ValueError:  # the exception message may contain the password
                raise ValueError("is not of the form postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
        return url


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        raise StartupError(f"EARMARK_{first_error['loc'][0]}".upper() + f": {first_error['msg']}") from None
