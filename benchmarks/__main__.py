"""Regenerate every result in the README and the manual. Requires Linux, an idle machine and about four hours."""

import os
import subprocess
import sys

BENCHMARKS = (
    *("bank", "engines", "calibration", "unlike_speakers", "builtin", "passphrase", "papers"),
    *("scale", "large_group", "enrollment", "throughput", "faults", "fuzz", "access"),
    *("live", "diarization", "replay", "console"),
    *("call_flow", "siprec", "archive", "voiceprint_updates"),
    *("synthetic_speech", "cases", "records"),
)

# Each benchmark runs in its own process, because some set the CPU affinity.
environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
failed_benchmarks = [
    name
    for name in BENCHMARKS
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=environment).returncode
]
sys.exit(f"Failed benchmarks: {', '.join(failed_benchmarks)}" if failed_benchmarks else 0)
