"""Quantize and score a real checkpoint, with its private memory: python benchmarks/real_models.py MODEL TEXT

Files that are only mapped do not count as private. It reads /proc, so it needs Linux.
"""

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path

import workbench as wb


def watch_memory(peak: list[float]) -> None:
    while True:
        status = Path("/proc/self/status").read_text()
        peak[0] = max(peak[0], 1024e-9 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", help="to score on")
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--refit", type=float, default=wb.GPTQ().refit)
    arguments, peak = parser.parse_args(), [0.0]
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    calibration = wb.Text(windows=arguments.calibration_windows)
    evaluation = wb.Text(arguments.text, windows=arguments.windows)
    with tempfile.TemporaryDirectory() as store:
        study = wb.Study(arguments.model, calibration=calibration, evaluation=evaluation, store=store)
        gptq = wb.PRESETS["int4-gptq"].replace(rounding=wb.GPTQ(refit=arguments.refit))
        for result in study.add({"int4-gptq": gptq, "int4-rtn": "int4-rtn"}):
            began, peak[0] = time.process_time(), 0.0
            row = result.row()
            print(
                "{recipe}: {mb:,.0f} MB, KL {kl:.3g} ({kl_low:.3g} to {kl_high:.3g}),".format(**row),
                f"{time.process_time() - began:.0f} CPU-s, {peak[0]:.1f} GB. {row['notes'] or ''}",
                flush=True,
            )


if __name__ == "__main__":
    main()
