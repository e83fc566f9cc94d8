"""Measures rnnserve beside its peers. A complete run of a section rewrites its tables in docs/performance.md."""

import argparse
import sys
import time
import traceback
from dataclasses import fields
from importlib import import_module

from benchmarks.child import ROOT
from benchmarks.options import Options
from benchmarks.page import publish
from benchmarks.report import progress

SECTIONS = (
    "kernels",
    "int16",
    "cfc",
    "graphs",
    "cells",
    "threads",
    "http",
    "application",
    "scaling",
    "streams",
    "silero",
    "generation",
    "tables",
    "forecasts",
)
PAGE = ROOT / "docs/performance.md"


def main() -> int:
    sections, options = _parse_arguments()
    failed = []
    for section in sections:
        started = time.monotonic()
        try:
            report = import_module(f"benchmarks.{section}").measure(options)
        except Exception:  # the other sections are still worth having
            traceback.print_exc()
            failed.append(section)
            continue
        print(f"\n## {section}\n\n{report.markdown()}\n", flush=True)
        if options.complete:
            publish(PAGE, section, report)
        written = f"wrote {PAGE.relative_to(ROOT)}" if options.complete else "a quick or partial run writes nothing"
        progress(f"{section} took {time.monotonic() - started:.0f} s; {written}")
    if failed:
        progress(f"failed, and left as they were on the page: {', '.join(failed)}")
    return 1 if failed else 0


def _parse_arguments() -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all if none is named")
    parser.add_argument("--quick", action="store_true", help="one round at the smallest size, to see that it works")
    picks = parser.add_argument_group("measure only some")
    everything = {each.name: getattr(Options, each.name) for each in fields(Options) if each.name != "quick"}
    for name, choices in everything.items():
        count = "*" if name == "peers" else "+"  # no peers at all times rnnserve alone
        picks.add_argument(f"--{name}", nargs=count, type=type(choices[0]), choices=choices, default=choices)
    arguments = parser.parse_args()
    if unknown := [section for section in arguments.sections if section not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    picked = {
        name: tuple(choice for choice in choices if choice in getattr(arguments, name))
        for name, choices in everything.items()
    }
    return arguments.sections or list(SECTIONS), Options(arguments.quick, **picked)


if __name__ == "__main__":
    sys.exit(main())
