#!/usr/bin/env python3
"""Opens a tensor that a flodl program shares, with no copy, and prints its least and largest value.

It reads the text of each `IpcHandle` from a line of standard input.
"""

import argparse
import ctypes
import json
import socket
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import runtime

HANDLE_BYTES = 64
DTYPES = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
DTYPES |= {"u8": torch.uint8, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}


def check_owner(handle: dict[str, Any]) -> None:
    """Raises ConnectionRefusedError if the owner has dropped the tensor or has ended."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect("\0" + handle["owner"])


def open_tensor(handle: dict[str, Any], waits: bool) -> torch.Tensor:
    """Nothing may write to the result."""
    check_owner(handle)
    uuids = (torch.cuda.get_device_properties(gpu).uuid for gpu in range(torch.cuda.device_count()))
    torch.cuda.set_device([str(uuid).replace("-", "") for uuid in uuids].index(handle["gpu"]))
    memory = runtime.cudaIpcMemHandle_t()
    ctypes.memmove(memory.getPtr(), bytes.fromhex(handle["tensor"]["memory"]), HANDLE_BYTES)
    status, address = runtime.cudaIpcOpenMemHandle(memory, runtime.cudaIpcMemLazyEnablePeerAccess)
    if status != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(f"cannot open the memory: {status}")
    written = torch.cuda.Event.from_ipc_handle(
        torch.cuda.current_device(), bytes.fromhex(handle["event"])
    )
    # A stream that waited for the event would hang if the owner died first.
    while waits and not written.query():
        check_owner(handle)
        time.sleep(0.001)

    dtype, shape = DTYPES[handle["tensor"]["dtype"]], torch.Size(handle["tensor"]["shape"])
    layout = {"shape": (shape.numel() * dtype.itemsize,), "typestr": "|u1", "version": 2}
    array = SimpleNamespace(__cuda_array_interface__=layout | {"data": (int(address), False)})
    return torch.as_tensor(array).view(dtype).view(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-wait", action="store_true", help="to see what the wait is for")
    args = parser.parse_args()
    torch.ones(1, device="cuda").aminmax()
    print("ready", flush=True)
    for line in sys.stdin:
        least, largest = open_tensor(json.loads(line), not args.no_wait).aminmax()
        print(least.item(), largest.item(), flush=True)


if __name__ == "__main__":
    main()
