#!/usr/bin/env python3
"""Prints the bytes and operations of four kernels, by flodl and by Nsight Compute."""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict

BYTES = {"dram__bytes.sum": 1}
# With the operations that each instruction stands for.
FLOPS = {
    "sm__ops_path_tensor_src_bf16_dst_fp32.sum": 1,
    "smsp__sass_thread_inst_executed_op_fadd_pred_on.sum": 1,
    "smsp__sass_thread_inst_executed_op_fmul_pred_on.sum": 1,
    "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum": 2,
}


def counted(binary: str) -> list[dict[str, float]]:
    """The metrics of each step's kernel. The card's clocks are left as they are."""
    ncu = ["ncu", "--csv", "--print-units", "base", "--clock-control", "none"]
    ncu += ["--nvtx", "--nvtx-include", "counted/", "--metrics", ",".join(BYTES | FLOPS)]
    run = subprocess.run([*ncu, binary, "--untraced"], stdout=subprocess.PIPE, text=True)
    if run.returncode != 0:
        sys.exit(run.stdout)
    lines = run.stdout.splitlines()
    kernels: dict[str, dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        kernels[row["ID"]][row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
    return list(kernels.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the benchmark `roofline`, built with the feature `cuda`")
    binary = parser.parse_args().binary
    reported = map(json.loads, subprocess.check_output([binary], text=True).splitlines())
    print("| kernel | bytes | Nsight Compute's | operations | Nsight Compute's | of the limit |")
    print("|---" * 6 + "|")
    for own, metrics in zip(reported, counted(binary), strict=True):
        moved, done = (
            sum(metrics[name] * each for name, each in kind.items()) for kind in (BYTES, FLOPS)
        )
        counts = " | ".join(f"{count:.4g}" for count in (own["bytes"], moved, own["flops"], done))
        print(f"| {own['step']} | {counts} | {own['share_of_limit']:.0%} |")


if __name__ == "__main__":
    main()
