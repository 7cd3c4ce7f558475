"""Configuration of the SIPREC listener, from EARMARK_SIPREC_* environment variables."""

import ssl
from ipaddress import IPv4Address, ip_address
from typing import Annotated, Self

from pydantic import (
    Field,
    FilePath,
    IPvAnyAddress,
    IPvAnyNetwork,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from earmark.base.errors import StartupError
from earmark.base.prefixed_settings import read_prefixed_settings
from earmark.streaming.siprec.rules import Rule

ENV_PREFIX = "EARMARK_SIPREC_"

type Port = Annotated[int, Field(ge=1, le=65535)]


class SiprecSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, hide_input_in_errors=True)

    host: IPvAnyAddress = IPv4Address("127.0.0.1")
    port: Port | None = None
    tls_port: Port | None = None
    rtp_ports: Annotated[tuple[Port, Port], NoDecode] = (20000, 20799)
    public_address: IPvAnyAddress | None = None
    tls_certificate: FilePath | None = None
    tls_key: FilePath | None = None
    tls_client_ca: FilePath | None = None
    allowed_networks: Annotated[list[IPvAnyNetwork], NoDecode] = []
    username: str = "earmark"
    password: SecretStr | None = Field(None, min_length=16)
    rules: list[Rule] = []

    @field_validator("rtp_ports", mode="before")
    @classmethod
    def _split_range(cls, value: object) -> object:
        return value.split("-") if isinstance(value, str) else value

    @field_validator("allowed_networks", mode="before")
    @classmethod
    def _split_list(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_listener(self) -> Self:
        if not self.is_enabled:
            return self
        if not self.rules:
            raise ValueError("RULES is required")
        if not self.even_rtp_ports:
            raise ValueError("RTP_PORTS must include an even port and the next one, as 20000-20799 does")
        if any(network.prefixlen == 0 for network in self.allowed_networks):
            raise ValueError("ALLOWED_NETWORKS must not include every address")
        if self.tls_port and not self.tls_certificate:
            raise ValueError("TLS_CERTIFICATE is required with a TLS port")
        if not (self.password or self.allowed_networks or (self.tls_client_ca and not self.port)):
            raise ValueError(
                f"PASSWORD or {ENV_PREFIX}ALLOWED_NETWORKS is required, or {ENV_PREFIX}TLS_CLIENT_CA for TLS alone"
            )
        return self

    @property
    def is_enabled(self) -> bool:
        return bool(self.port or self.tls_port)

    @property
    def even_rtp_ports(self) -> range:
        """The ports for RTP. RTCP uses the port after each."""
        first_port, last_port = self.rtp_ports
        return range(first_port + first_port % 2, last_port, 2)

    def is_in_allowed_network(self, host: str) -> bool:
        address = ip_address(host)
        return any(address in network for network in self.allowed_networks)

    def create_tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_port and self.tls_certificate):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later, and no system roots
        try:
            context.load_cert_chain(self.tls_certificate, self.tls_key, password="")
            if self.tls_client_ca:
                context.load_verify_locations(self.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise StartupError(
                f"{ENV_PREFIX}TLS_CERTIFICATE, _TLS_KEY and _TLS_CLIENT_CA must be unencrypted PEM files: {error}"
            ) from None
        return context


def read_siprec_settings() -> SiprecSettings:
    return read_prefixed_settings(SiprecSettings, "RULES")
