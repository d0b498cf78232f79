"""The memory and CPU time that sampling a large source takes, beyond those of a small one.

python benchmarks/large_source.py FOLDER [--megabytes 1000] [--formats jsonl csv ...]
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

FORMATS = ["jsonl", "json", "csv", "tsv", "txt", "parquet", "documents", "books"]
CHARACTERS = 500


def texts(megabytes):
    chance = random.Random(0)
    for _ in range(int(megabytes * 1e6) // CHARACTERS):
        yield chance.randbytes(CHARACTERS * 3 // 7).hex(" ", 3)


def write(path, form, megabytes):
    source = texts(megabytes)
    if form == "books":  # rows of a megabyte
        form, source = "jsonl", (" ".join(each) for each in iter(lambda rest=source: list(islice(rest, 2000)), []))
    if form == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.write_table(pyarrow.table({"text": list(source)}), path, row_group_size=10**7)
    if form == "documents":
        path.mkdir()
        for number, paragraphs in enumerate(iter(lambda: list(islice(source, 200)), [])):
            (path / f"{number}.txt").write_text("\n\n".join(paragraphs))
        return None
    with path.open("w", newline="") as file:
        if form in ("csv", "tsv"):
            table = csv.writer(file, delimiter="," if form == "csv" else "\t")
            table.writerow(["id", "text"])
            table.writerows(enumerate(source))
        elif form == "json":
            file.writelines(("," if n else "[") + json.dumps({"text": text}) for n, text in enumerate(source))
            file.write("]")
        else:
            file.writelines((text if form == "txt" else json.dumps({"text": text})) + "\n" for text in source)
    return None


def sample(path, small):
    """In a process of its own, so that the peak is this source's."""
    import lesion
    from lesion.items.pools import read_pools

    data = {"data": {"large": path, "small": small}}
    pool = read_pools(lesion.Study(model="none", atlas=data, passes={"test": data}))["test", "large"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"rows": pool.size, "kept": len(pool.items), "peak": peak, "seconds": time.process_time()}))


def in_new_process(*arguments):
    return subprocess.run([sys.executable, __file__, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=settings.folder) as name:
        small, other = Path(name, "small.txt"), Path(name, "other.txt")
        write(small, "txt", 0.1)
        write(other, "txt", 0.1)
        base = json.loads(in_new_process("sample", other, small))
        print(f"base: {base['peak'] / 1e6:.0f} MB")
        for form in settings.formats:
            with tempfile.TemporaryDirectory(dir=name) as scratch:
                path = Path(scratch, "large.jsonl" if form == "books" else f"large.{form}")
                in_new_process("write", path, form, settings.megabytes)
                found = json.loads(in_new_process("sample", path, small))
            print(
                f"{form}: {found['rows']:,} rows, {found['kept']:,} kept, "
                f"+{(found['peak'] - base['peak']) / 1e6:.0f} MB, "
                f"+{found['seconds'] - base['seconds']:.0f} s of CPU",
                flush=True,
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", path, form, megabytes]:
            write(Path(path), form, float(megabytes))
        case ["sample", path, small]:
            sample(path, small)
        case _:
            main()
