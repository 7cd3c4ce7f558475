"""Live calls with the test model: time to match, false accept rate, and latency under load."""

import asyncio
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, cycle
from typing import Annotated

import numpy as np
import typer
import uvloop
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException
from websockets.frames import Frame, Opcode
from websockets.protocol import State

from benchmarks.measurement import describe_machine, get_cpu_seconds
from benchmarks.reporting import format_table, publish_results
from earmark_client import Client, LiveAnswer
from tests.harness.audio_files import read_pcm
from tests.harness.call_fingerprints import restart_without_call_fingerprints
from tests.harness.corpus import CALLS_DIRECTORY, IMPOSTOR_LABEL, NEURAL_SETTINGS
from tests.harness.deployment import Deployment, start_deployment

GROUP, FALSE_MATCH_RATE = "callers", 0.05
BYTES_PER_SECOND = 16000
FRAME_BYTES = BYTES_PER_SECOND // 50  # 20 ms
TARGET_LAG_S, ABORT_LAG_S = 1, 5
IMPOSTOR_CALLS_IN_TEN = 3
CONNECTION_LEAD_SECONDS = 3


@cache
def load_calls(channel: str) -> tuple[list[tuple[str, bytes]], list[bytes]]:
    """Return `(speaker, audio)` target calls and impostor calls. A call is all of one book chapter's clips."""
    clips = defaultdict(list)
    for file in sorted((CALLS_DIRECTORY / channel).glob("*/*")):
        clips[file.parent.name, file.name.partition("-")[0]].append(file)
    calls = [(speaker, read_pcm(files)) for (speaker, _), files in clips.items()]
    target_calls = [(speaker, audio) for speaker, audio in calls if speaker != IMPOSTOR_LABEL]
    return target_calls, [audio for speaker, audio in calls if speaker == IMPOSTOR_LABEL]


def stream_audio(client: Client, audio: bytes) -> list[LiveAnswer]:
    return list(client.stream(GROUP, [audio], encoding="s16le", sample_rate=8000))


def find_first_match(results: Sequence[LiveAnswer]) -> LiveAnswer | None:
    return next((result for result in results if result["decision"] == "match"), None)


def format_proportion(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})"


def measure_accuracy(client: Client, channel: str) -> dict[str, str]:
    target_calls, impostor_calls = load_calls(channel)
    match_times_s, n_misidentified, n_false_changes, detection_delays_s = [], 0, 0, []
    for call_index, (speaker, audio) in enumerate(target_calls):
        results = stream_audio(client, audio)
        match = find_first_match(results)
        match_times_s.append(match["speech_seconds"] if match and match["speaker"] == speaker else np.inf)
        n_misidentified += bool(match and match["speaker"] != speaker)
        if not match or match["speaker"] != speaker:
            continue
        n_false_changes += results[-1]["voice_changed"]
        speaker_change_s = match["audio_seconds"] + call_index % 4  # varies the offset within a window
        target_audio = audio[: int(speaker_change_s * BYTES_PER_SECOND) // 2 * 2]
        change_results = stream_audio(client, target_audio + impostor_calls[call_index % len(impostor_calls)])
        detection_s = next((result["audio_seconds"] for result in change_results if result["voice_changed"]), np.inf)
        detection_delays_s.append(detection_s - len(target_audio) / BYTES_PER_SECOND)
    n_false_accepts = sum(find_first_match(stream_audio(client, audio)) is not None for audio in impostor_calls)
    return {
        "Speech until the match, median caller": f"{np.median(match_times_s):.1f} s",
        "Callers matched within 3 s of speech": format_proportion(
            int(np.sum(np.less_equal(match_times_s, 3))), len(target_calls)
        ),
        "Callers ever matched": format_proportion(int(np.isfinite(match_times_s).sum()), len(target_calls)),
        "Callers matched as someone else": format_proportion(n_misidentified, len(target_calls)),
        "Impostors ever matched": format_proportion(n_false_accepts, len(impostor_calls)),
        "Handovers to an impostor reported": format_proportion(
            int(np.isfinite(detection_delays_s).sum()), len(detection_delays_s)
        ),
        "Audio from the handover to its report, median": f"{np.median(detection_delays_s):.1f} s",
        "Changes reported where there was none": format_proportion(n_false_changes, len(detection_delays_s)),
    }


@dataclass
class LoadResult:
    n_calls: int
    lags_s: list[float] = field(default_factory=list)  # of each result, after the last audio that it covers
    match_speech_seconds: dict[int, float] = field(default_factory=dict)  # at the first match, by call index
    n_completed_calls: int = 0
    cores_used: float | None = None

    @property
    def meets_target(self) -> bool:
        return self.n_completed_calls == self.n_calls and max(self.lags_s) < TARGET_LAG_S

    def format_row(self) -> list[object]:
        lags_s, speech_seconds = self.lags_s or [np.nan], list(self.match_speech_seconds.values())
        return [
            self.n_calls,
            self.n_completed_calls,
            len(self.lags_s),
            *(f"{lag_s:.2f} s" for lag_s in np.quantile(lags_s, [0.5, 0.99, 1])),
            len(speech_seconds),
            f"{np.median(speech_seconds):.1f} s" if speech_seconds else "",
            "" if self.cores_used is None else f"{self.cores_used:.2f}",
        ]


def send_in_real_time(socket: ClientConnection, audio: bytes, start_time: float, offset: int = 0) -> None:
    """Send the frame at `offset`, and schedule the next. `socket.send` would take much of the CPU under test."""
    if socket.state is not State.OPEN or socket.transport.is_closing():
        return
    if offset >= len(audio):
        socket.transport.write(Frame(Opcode.TEXT, b'{"event": "end"}').serialize(mask=True))
        return
    end = offset + FRAME_BYTES
    socket.transport.write(Frame(Opcode.BINARY, audio[offset:end]).serialize(mask=True))
    delay_s = start_time + min(end + FRAME_BYTES, len(audio)) / BYTES_PER_SECOND - time.monotonic()
    socket.loop.call_later(delay_s, send_in_real_time, socket, audio, start_time, end)


async def receive_results(
    service: Deployment, audio: bytes, claimed_speaker: str | None, start_time: float
) -> AsyncGenerator[LiveAnswer]:
    """Stream `audio` in real time from `start_time`, and yield the call's results."""
    url = f"ws://127.0.0.1:{service.port}/v1/groups/{GROUP}/stream?encoding=s16le&sample_rate=8000"
    url += f"&speaker={claimed_speaker}" if claimed_speaker else ""
    headers = {"Authorization": f"Bearer {service.key}"}
    await asyncio.sleep(start_time - CONNECTION_LEAD_SECONDS - time.monotonic())
    # Without timeouts, an overloaded service shows as lag.
    socket = await connect(
        url, additional_headers=headers, proxy=None, compression=None, open_timeout=None, ping_interval=None
    )
    try:
        await asyncio.sleep(start_time + FRAME_BYTES / BYTES_PER_SECOND - time.monotonic())
        send_in_real_time(socket, audio, start_time)
        async for message in socket:
            if (result := json.loads(message))["event"] == "error":
                raise RuntimeError(f"A call failed: {message!r}")
            yield result
    finally:
        socket.transport.abort()  # a closing handshake would wait for the service's backlog


def plan_load_calls(n_calls: int) -> list[tuple[bytes, str | None]]:
    """Return the audio and the claimed speaker of each call.

    Half of the speakers make one call with a claim, because a second would be a replay and need no further checks.
    """
    target_calls, impostor_calls = load_calls("landline")
    audio_by_speaker: dict[str, bytes] = defaultdict(bytes)
    for speaker, audio in target_calls:
        audio_by_speaker[speaker] += audio
    calls = [(audio, speaker if index % 2 else None) for index, (speaker, audio) in enumerate(audio_by_speaker.items())]
    targets, impostors = chain(calls, cycle(calls[::2])), cycle((audio, None) for audio in impostor_calls)
    return [next(impostors if index % 10 < IMPOSTOR_CALLS_IN_TEN else targets) for index in range(n_calls)]


async def run_load_test(service: Deployment, n_calls: int, call_seconds: int, ramp_seconds: int) -> LoadResult:
    """Start `n_calls` evenly over `ramp_seconds`. Each loops its audio. Stop them all at a lag of `ABORT_LAG_S`."""
    calls, n_bytes, load_result = plan_load_calls(n_calls), call_seconds * BYTES_PER_SECOND, LoadResult(n_calls)
    start_times = (time.monotonic() + CONNECTION_LEAD_SECONDS + np.linspace(0, ramp_seconds, n_calls)).tolist()

    async def measure_call(index: int) -> None:
        (audio, claimed_speaker), start_time = calls[index], start_times[index]
        looped_audio = (audio * -(-n_bytes // len(audio)))[:n_bytes]
        async with aclosing(receive_results(service, looped_audio, claimed_speaker, start_time)) as results:
            async for result in results:
                load_result.lags_s.append(lag_s := time.monotonic() - start_time - result["audio_seconds"])
                load_result.n_completed_calls += result["ended_by"] == "end"
                if result["decision"] == "match":
                    load_result.match_speech_seconds.setdefault(index, result["speech_seconds"])
                if lag_s > ABORT_LAG_S:
                    raise TimeoutError

    async def measure_cores_used() -> None:
        """Measure the service's CPU time per second while all calls are in progress."""
        await asyncio.sleep(start_times[-1] - time.monotonic())
        cpu_start_s, start_time = get_cpu_seconds(service.processes["serve"].pid), time.monotonic()
        await asyncio.sleep(call_seconds - ramp_seconds)
        cpu_seconds = get_cpu_seconds(service.processes["serve"].pid) - cpu_start_s
        load_result.cores_used = cpu_seconds / (time.monotonic() - start_time)

    try:
        timeout_s = CONNECTION_LEAD_SECONDS + ramp_seconds + call_seconds + ABORT_LAG_S
        async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as tasks:
            for coroutine in (measure_cores_used(), *map(measure_call, range(n_calls))):
                tasks.create_task(coroutine)
    except* TimeoutError:
        pass  # reported as calls that did not complete
    except* (RuntimeError, OSError, WebSocketException) as errors:
        print(f"The run of {n_calls} calls was stopped: {errors.exceptions[0]}", file=sys.stderr)
    return load_result


def measure_capacity(service: Deployment, max_calls: int, n_runs: int, call_seconds: int, ramp_seconds: int) -> str:
    """Run `max_calls`, and then bisect for the largest number of calls that meets the target. Return the report."""
    n_passing_calls, n_failing_calls, n_calls = 0, max_calls, max_calls
    results: list[LoadResult] = []
    while len(results) < n_runs and n_calls > n_passing_calls:
        restart_without_call_fingerprints(service)
        with Client(service.url, service.key) as client:
            stream_audio(client, plan_load_calls(1)[0][0])  # loads the models
        results.append(result := uvloop.run(run_load_test(service, n_calls, call_seconds, ramp_seconds)))
        print(result.format_row(), file=sys.stderr)
        if result.meets_target:
            n_passing_calls = n_calls
        else:
            n_failing_calls = n_calls
        n_calls = (n_passing_calls + n_failing_calls) // 2
    header = ["Calls", "Completed", "Answers", "Median lag", "99th percentile", "Worst", "Matched"]
    header += ["Speech until the match, median", "Cores that the service used"]
    rows = [result.format_row() for result in sorted(results, key=lambda result: result.n_calls)]
    passing_runs = f"Runs of up to {n_passing_calls} calls" if n_passing_calls else "None of these runs"
    return (
        f"{format_table(header, rows)}\n\n{passing_runs} kept every result under {TARGET_LAG_S} s behind. "
        f"Calls of {call_seconds} s started over {ramp_seconds} s, on {describe_machine()}."
    )


def main(
    calls: Annotated[int, typer.Option(min=1, help="Concurrent calls")] = 150,
    runs: Annotated[int, typer.Option(min=1, help="At most, to find how many calls meet the target")] = 5,
    call_seconds: int = 75,
    ramp_seconds: Annotated[int, typer.Option(help="From the first call's start to the last call's")] = 60,
    accuracy: bool = True,
) -> None:
    if not 0 <= ramp_seconds < call_seconds:
        raise typer.BadParameter(f"ramp_seconds={ramp_seconds} must be from 0 to below call_seconds={call_seconds}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # inherited by the service
    settings = NEURAL_SETTINGS | {"MAX_LIVE_CALLS": str(calls)}  # the default is below the load
    with start_deployment(None, settings) as service, Client(service.url, service.key) as client:
        client.put_group(GROUP, classifiers=[], false_match_rate=FALSE_MATCH_RATE)
        for speaker in sorted((CALLS_DIRECTORY / "enrol").iterdir()):
            client.enrol(GROUP, speaker.name, sorted(speaker.iterdir()))
        client.wait_until_trained(GROUP)
        if accuracy:
            landline = measure_accuracy(client, "landline")
            mobile = measure_accuracy(client, "mobile")
            rows = [[name, landline[name], mobile[name]] for name in landline]
            publish_results("live-accuracy", format_table(["", "Landline", "Mobile"], rows))
        publish_results("live-load", measure_capacity(service, calls, runs, call_seconds, ramp_seconds))


if __name__ == "__main__":
    typer.run(main)
