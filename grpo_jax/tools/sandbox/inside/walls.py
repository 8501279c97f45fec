"""Isolates episodes from each other, within the worker that bubblewrap has isolated."""

import ctypes
import errno
import os
import resource

_NEWNS, _NEWUSER, _NEWPID = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _NO_SUID_OR_DEVICES = 1, 2 | 4
_SET_DUMPABLE, _CAPABILITIES_V3 = 4, 0x20080522
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_NOBODY = 65534
# Ways to reach another episode or the user's keyring, to hold memory that no limit counts, and
# into parts of the kernel that no calculation needs.
_DENIED = """socket bind connect shmget semget msgget mq_open memfd_create memfd_secret keyctl
    add_key request_key io_uring_setup bpf perf_event_open userfaultfd ptrace syslog"""

_libc = ctypes.CDLL(None, use_errno=True)


class Walls:
    """Confines the worker, which goes on as the first process of its own PID namespace.

    So the worker's death ends every episode, and an episode's death ends whatever it started.
    """

    def __init__(self, disk_mb: int) -> None:
        _leave_root()
        _enter_namespaces()
        if child := os.fork():
            os.close(0)
            os._exit(bool(os.waitpid(child, 0)[1]))
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        _mount_empty(b"/proc", _READ_ONLY, b"")  # It would list the other episodes.
        _deny_system_calls()
        _require_a_process_limit()
        self._disk = b"size=%dm,nr_inodes=4096" % disk_mb
        self._capset = _libc.capset
        self._no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3), (ctypes.c_uint32 * 6)()

    def fork(self) -> int:
        """Forks a child into a new PID namespace, and returns what `os.fork` does."""
        _check(_libc.unshare(_NEWPID), "unshare")
        child = -1
        try:
            child = os.fork()
        finally:
            if child:
                _check(_libc.setns(self._own_pids, _NEWPID), "setns")
        return child

    def enclose(self, processes: int) -> None:
        """Gives the child an empty /tmp, no capabilities and a limit on processes.

        The kernel counts processes by user namespace, so the child also gets one of its own.
        """
        _check(_libc.unshare(_NEWNS), "unshare")
        _mount_empty(b"/tmp", _NO_SUID_OR_DEVICES, self._disk)
        os.chdir("/tmp")
        _check(_libc.unshare(_NEWUSER), "unshare")
        _check(self._capset(*self._no_capabilities), "capset")
        resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))


def _leave_root() -> None:
    if os.getuid() == 0:
        try:
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
        except OSError:  # Root of a container with one user. The process limit is checked anyway.
            return
        _check(_libc.prctl(_SET_DUMPABLE, 1, 0, 0, 0), "prctl")  # Or /proc/self stays root's.


def _enter_namespaces() -> None:
    maps = {"uid_map": os.getuid(), "gid_map": os.getgid()}
    _check(_libc.unshare(_NEWUSER | _NEWNS | _NEWPID), "unshare")
    lines = {"setgroups": "deny"} | {name: f"{_NOBODY} {id} 1" for name, id in maps.items()}
    for name, line in lines.items():
        file = os.open(f"/proc/self/{name}", os.O_WRONLY)
        os.write(file, line.encode())
        os.close(file)


def _mount_empty(path: bytes, flags: int, options: bytes) -> None:
    _check(_libc.mount(b"tmpfs", path, b"tmpfs", ctypes.c_ulong(flags), options), "mount")


def _deny_system_calls() -> None:
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    numbers = [seccomp.seccomp_syscall_resolve_name(name.encode()) for name in _DENIED.split()]
    known = [number for number in numbers if number != -1]
    failures = [seccomp.seccomp_rule_add(rules, _FAIL_WITH | errno.EPERM, n, 0) for n in known]
    if any(failures) or seccomp.seccomp_load(rules):
        raise OSError("seccomp refused the filter")


def _require_a_process_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, hard))
    try:
        if os.fork() == 0:
            os._exit(0)
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    else:
        raise OSError("no process limit binds this user")


def _check(status: int, name: str) -> None:
    if status:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
