"""Rerun the papers' experiments, and write the results into docs/papers.md."""

import argparse
import time

from threadpoolctl import threadpool_limits

from benchmarks.papers import advqsi, baselines, fusion, methods, survey, sweeps

SECTIONS = {
    "classifiers": methods.compare_classifiers,
    "front-ends": methods.compare_front_ends,
    "speed": baselines.compare_speed,
    "chapter-3": sweeps.reproduce_chapter_3,
    "chapter-4": sweeps.reproduce_chapter_4,
    "chapter-5": advqsi.reproduce_chapter_5,
    "advqsi": advqsi.run_ablations,
    "chapter-6": fusion.reproduce_chapter_6,
    "fusion": fusion.evaluate_learned_fusion,
    "survey": survey.reproduce_tables,
}

parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default")
section_names = parser.parse_args().sections
if unknown := [name for name in section_names if name not in SECTIONS]:
    parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
with threadpool_limits(1):
    for name in section_names or SECTIONS:
        cpu_start_s = time.process_time()
        SECTIONS[name]()
        print(f"{name} took {time.process_time() - cpu_start_s:.0f} s of CPU time\n", flush=True)
