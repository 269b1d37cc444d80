"""`python perf/loopback.py COMMAND...` runs a command that can reach nothing but this machine.

vLLM and SGLang probe a public address to learn their own, report usage, and listen on every
interface. So they get a network namespace that holds only loopback, and have their reports off.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

# For a host that has no network and allows no namespace. Anywhere else the lack of one is an error.
OFFLINE_HOST = "ENGINE_HOST_IS_OFFLINE"

_SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def command(*arguments: object) -> list[str]:
    return [sys.executable, __file__, *map(str, arguments)]


def is_entered() -> bool:
    alone = [name for _, name in socket.if_nameindex()] == ["lo"]
    return _SETTINGS.items() <= os.environ.items() and (alone or OFFLINE_HOST in os.environ)


def _enter() -> None:
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)):
        if OFFLINE_HOST in os.environ:
            return
        sys.exit(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    if user:
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


if __name__ == "__main__":
    _enter()
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | _SETTINGS)
