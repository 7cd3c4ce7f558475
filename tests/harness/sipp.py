"""Scenarios for SIPp as a SIPREC client on loopback."""

import csv
import struct
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from earmark.cli.local_service import find_free_port
from tests.harness.siprec import LOOPBACK, PASSWORD, build_body, build_metadata, build_sdp

FAILED_CALLS_EXIT_CODE = 1


def _build_request(
    method: str, *headers: str, sdp: str | None = None, metadata: str | None = None, branch: str = "[branch]"
) -> str:
    content_type, body = build_body(sdp and sdp.replace("m=audio 9 ", "m=audio [auto_media_port] "), metadata)
    lines = [
        f"{method} sip:[service]@[remote_ip]:[remote_port] SIP/2.0",
        f"Via: SIP/2.0/[transport] [local_ip]:[local_port];branch={branch}",
        "From: <sip:sipp@[local_ip]>;tag=[pid]-[call_number]",
        "Call-ID: [call_id]",
        f"CSeq: [cseq] {method}",
        "Contact: <sip:sipp@[local_ip]:[local_port]>;+sip.src",
        "Max-Forwards: 70",
        *headers,
        *([f"Content-Type: {content_type}"] if body else []),
        "Content-Length: [len]",
        "",
        body.replace("\r\n", "\n"),
    ]
    retransmission = "" if method == "ACK" else ' retrans="500"'
    return f"<send{retransmission}><![CDATA[\n{'\n'.join(lines)}\n]]></send>"


_TO_HEADER = "To: <sip:[service]@[remote_ip]>"
_DIALOG_TO_HEADER = f"{_TO_HEADER}[peer_tag_param]"
_RECEIVE_OK = '<recv response="100" optional="true"/><recv response="200"/>'


def build_invite_steps(*headers: str) -> str:
    """Start a session with two streams, after a digest challenge. The customer sends the first stream."""
    headers, sdp, metadata = (_TO_HEADER, "Require: siprec", *headers), build_sdp(), build_metadata()
    return "".join(
        [
            _build_request("INVITE", *headers, sdp=sdp, metadata=metadata),
            '<recv response="401" auth="true"/>',
            _build_request("ACK", _DIALOG_TO_HEADER, branch="[branch-2]"),
            _build_request("INVITE", *headers, "[authentication]", sdp=sdp, metadata=metadata),
            _RECEIVE_OK,
            _build_request("ACK", _DIALOG_TO_HEADER),
        ]
    )


def build_reinvite_steps(direction: str) -> str:
    invite = _build_request("INVITE", _DIALOG_TO_HEADER, sdp=build_sdp(direction))
    return invite + _RECEIVE_OK + _build_request("ACK", _DIALOG_TO_HEADER)


def build_bye_steps() -> str:
    return _build_request("BYE", _DIALOG_TO_HEADER) + '<recv response="200"/>'


def build_pause_step(seconds: float) -> str:
    return f'<pause milliseconds="{round(1000 * seconds)}"/>'


def build_stream_steps(mulaw_path: Path) -> str:
    """Let SIPp packetize a headerless µ-law file, and wait until it is sent."""
    action = f'<nop><action><exec rtp_stream="{mulaw_path},1,0"/></action></nop>'
    return action + build_pause_step(mulaw_path.stat().st_size / 8000 + 0.3)


def build_capture_steps(capture_paths: Sequence[Path]) -> str:
    """Replay capture number `[field0]`, and wait `[field1]` milliseconds. SIPp needs raw sockets for this."""
    steps = [
        f'<nop><action><assignstr assign_to="text" value="[field{index}]"/>'
        f'<todouble assign_to="{name}" variable="text"/></action></nop>'
        for index, name in enumerate(["capture", "duration"])
    ]
    steps += [
        f'<nop><action><test assign_to="selected" variable="capture" compare="equal" value="{index}"/></action></nop>'
        f'<nop condexec="selected"><action><exec play_pcap_audio="{path}"/></action></nop>'
        for index, path in enumerate(capture_paths)
    ]
    return "".join([*steps, '<pause variable="duration"/>'])


def write_capture(path: Path, arrivals: Iterable[tuple[float, bytes]]) -> None:
    """Write `(arrival_s, rtp_packet)` as a pcap file of Ethernet frames. SIPp replaces the addresses and ports."""
    records = [struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)]
    for arrival_s, packet in arrivals:
        ip_header = struct.pack("!BxH4xBB10x", 0x45, 28 + len(packet), 64, 17)
        frame = bytes(12) + b"\x08\x00" + ip_header + struct.pack("!HHH2x", 6000, 6000, 8 + len(packet)) + packet
        seconds, microseconds = divmod(round(1e6 * (1 + arrival_s)), 10**6)
        records.append(struct.pack("<IIII", seconds, microseconds, len(frame), len(frame)) + frame)
    path.write_bytes(b"".join(records))


def run_sipp(
    directory: Path, port: int, steps: Iterable[str], *arguments: str, allow_failed_calls: bool = False
) -> list[dict[str, str]]:
    """Run a scenario against `port`, and return SIPp's statistics for each second."""
    scenario_path, statistics_path = directory / "scenario.xml", directory / "statistics.csv"
    scenario = f'<?xml version="1.0" encoding="ISO-8859-1" ?>\n<scenario name="SIPREC">{"".join(steps)}</scenario>\n'
    scenario_path.write_text(scenario.replace("/><", "/>\n<").replace("</send>", "</send>\n"))
    command = ["sipp", f"{LOOPBACK}:{port}", "-sf", str(scenario_path), "-nostdin", "-au", "earmark", "-ap", PASSWORD]
    command += ["-i", LOOPBACK, "-p", str(find_free_port()), "-mi", LOOPBACK, "-mp", str(find_free_port())]
    command += ["-ci", LOOPBACK, "-recv_timeout", "30000", "-trace_stat", "-stf", str(statistics_path), "-fd", "1"]
    process = subprocess.run([*command, *arguments], cwd=directory, capture_output=True, text=True, errors="replace")
    if process.returncode == FAILED_CALLS_EXIT_CODE and allow_failed_calls:
        print(f"Calls failed in SIPp: {process.stderr[-2000:]}", file=sys.stderr)
    elif process.returncode:
        raise RuntimeError(f"SIPp exited with code {process.returncode}: {process.stderr[-2000:]}")
    with statistics_path.open() as file:
        return list(csv.DictReader(file, delimiter=";"))
