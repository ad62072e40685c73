"""Measures the peak memory and the CPU time of `attnres prepare` at two sizes.

    python scripts/measure_prepare.py [MEGABYTES]

The larger corpus is ten times the smaller. Both have a validation file, so that identical documents are counted too.
"""

import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = (".jsonl", ".json", ".csv", ".parquet", ".npy")
DOCUMENT_BYTES = 2000
SEPARATOR = 256


def documents(count: int) -> Iterator[str]:
    """Yields random text, which no format can compress much."""
    for _ in range(count):
        yield os.urandom(DOCUMENT_BYTES // 2).hex()


def write(path: Path, count: int) -> None:
    """Writes `count` documents in the format that the suffix names. A Parquet file gets a single row group."""
    import numpy as np
    import pyarrow.parquet

    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": list(documents(count))}), path, row_group_size=count)
    elif path.suffix == ".npy":
        tokens = np.random.default_rng(count).integers(SEPARATOR, size=(count, DOCUMENT_BYTES // 2), dtype=np.uint16)
        tokens[:, -1] = SEPARATOR
        np.save(path, tokens)
    elif path.suffix == ".json":
        path.write_text(json.dumps([{"text": text} for text in documents(count)]))
    elif path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(count))
    else:
        with path.open("w") as file:
            csv.writer(file).writerows([["text"], *([text] for text in documents(count))])


def measure(suffix: str, megabytes: int) -> tuple[float, float]:
    """Returns the command's peak memory in MB and its CPU seconds."""
    count = megabytes * 10**6 // DOCUMENT_BYTES
    with tempfile.TemporaryDirectory() as folder:
        for name, size in (("train", count), ("validation", count // 100)):
            # A child's peak memory starts at its parent's, so this process must stay small.
            writer = multiprocessing.Process(target=write, args=(Path(folder, name + suffix), size))
            writer.start()
            writer.join()
        command = [sys.executable, "-m", "sweeps", "prepare", folder, f"--out={folder}/store", "--tokenizer=bytes"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"Preparing {suffix} files failed.")
    return usage.ru_maxrss / 1000, usage.ru_utime + usage.ru_stime


def main() -> None:
    """Prints one row for each format."""
    small = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    for suffix in SUFFIXES:
        small_memory, small_seconds = measure(suffix, small)
        large_memory, large_seconds = measure(suffix, 10 * small)
        memory = f"{small_memory:.0f} MB, {large_memory:.0f} MB"
        seconds = f"{small_seconds:.1f} s, {large_seconds:.1f} s"
        print(f"| `{suffix}` | {memory} | {seconds} | {large_seconds / small_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
