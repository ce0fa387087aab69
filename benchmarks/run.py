"""Run every benchmark, or those named: python benchmarks/run.py [NAME]..."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NOT_BENCHMARKS = ("common", "run", "symbolic_peer")


def main(names):
    scripts = sorted(path.stem for path in HERE.glob("*.py") if path.stem not in NOT_BENCHMARKS)
    # One thread each, so that CPU time is also the time that a user waits.
    environment, failed = os.environ | {"OPENBLAS_NUM_THREADS": "1"}, []
    for name in names or scripts:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, HERE / f"{name}.py"], env=environment).returncode:
            failed.append(name)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
