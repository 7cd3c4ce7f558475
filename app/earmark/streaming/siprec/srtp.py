"""SRTP with keys from SDP security descriptions (SDES, RFC 4568), on libsrtp."""

import base64
import re
import secrets
from typing import NamedTuple

from pylibsrtp import Policy, Session

REPLAY_WINDOW_PACKETS = 1024


class CryptoSuite(NamedTuple):
    profile: int
    key_bytes: int  # the master key and its salt
    rtp_tag_bytes: int  # of the authentication tag that follows the MKI; an AEAD suite has none there
    rtcp_tag_bytes: int


CRYPTO_SUITES = {
    "AES_CM_128_HMAC_SHA1_80": CryptoSuite(Policy.SRTP_PROFILE_AES128_CM_SHA1_80, 30, 10, 10),
    "AES_CM_128_HMAC_SHA1_32": CryptoSuite(Policy.SRTP_PROFILE_AES128_CM_SHA1_32, 30, 4, 10),
    "AEAD_AES_128_GCM": CryptoSuite(Policy.SRTP_PROFILE_AEAD_AES_128_GCM, 28, 0, 0),
    "AEAD_AES_256_GCM": CryptoSuite(Policy.SRTP_PROFILE_AEAD_AES_256_GCM, 44, 0, 0),
}
# One key, with an optional lifetime and master key identifier (MKI). WSH is only a hint; the other session parameters
# disable encryption or authentication, or derive new keys.
_CRYPTO_PATTERN = re.compile(
    r"(?P<tag>\d{1,9})\s+(?P<suite>\w+)\s+inline:(?P<key>[A-Za-z0-9+/]+)={0,2}"
    r"(?:\|(?:2\^)?\d+)?(?:\|\d+:(?P<mki_bytes>\d{1,3}))?(?:\s+WSH=\d+)?",
    re.ASCII,
)


class CryptoAttribute(NamedTuple):
    tag: str
    suite_name: str
    key: bytes
    mki_bytes: int


def parse_crypto_attribute(value: str) -> CryptoAttribute | None:
    """Parse the value of `a=crypto`, or return None if it is malformed or unsupported."""
    if not (match := _CRYPTO_PATTERN.fullmatch(value.strip())) or not (suite := CRYPTO_SUITES.get(match["suite"])):
        return None
    if len(match["key"]) != (4 * suite.key_bytes + 2) // 3:
        return None
    return CryptoAttribute(
        match["tag"], match["suite"], base64.b64decode(match["key"] + "=="), int(match["mki_bytes"] or 0)
    )


class SrtpContext:
    """The keys of one media stream. The `unprotect` methods raise `pylibsrtp.Error` or `ValueError`."""

    def __init__(self, remote: CryptoAttribute, previous: SrtpContext | None) -> None:
        self.remote = remote
        self._suite = CRYPTO_SUITES[remote.suite_name]
        self._inbound = self._create_session(remote.key, Policy.SSRC_ANY_INBOUND)
        self._local_key: bytes = secrets.token_bytes(self._suite.key_bytes)
        self._outbound: Session = self._create_session(self._local_key, Policy.SSRC_ANY_OUTBOUND)
        if previous and previous.remote.suite_name == remote.suite_name:
            self._local_key, self._outbound = previous._local_key, previous._outbound
            if previous.remote.key == remote.key:
                self._inbound = previous._inbound  # keeps the rollover counter and the replay window

    def _create_session(self, key: bytes, ssrc_type: int) -> Session:
        policy = Policy(key, ssrc_type, srtp_profile=self._suite.profile)
        policy.window_size = REPLAY_WINDOW_PACKETS
        return Session(policy)

    def format_local_attribute(self) -> str:
        return f"{self.remote.tag} {self.remote.suite_name} inline:{base64.b64encode(self._local_key).decode()}"

    def unprotect_rtp(self, packet: bytes) -> bytes:
        return self._inbound.unprotect(self._remove_mki(packet, self._suite.rtp_tag_bytes))

    def unprotect_rtcp(self, packet: bytes) -> bytes:
        return self._inbound.unprotect_rtcp(self._remove_mki(packet, self._suite.rtcp_tag_bytes))

    def protect_rtcp(self, packet: bytes) -> bytes:
        return self._outbound.protect_rtcp(packet)

    def _remove_mki(self, packet: bytes, tag_bytes: int) -> bytes:
        """pylibsrtp has no MKI support. The field is not authenticated, and identifies the only key."""
        tag_start = max(0, len(packet) - tag_bytes)
        return packet[: max(0, tag_start - self.remote.mki_bytes)] + packet[tag_start:]
