"""Seccomp: which system calls a process may make. Whatever is not listed fails."""

import ctypes
import errno
import functools
import os
import socket
import struct
from dataclasses import dataclass

from kernelloop.sandbox.process.landlock import checked, libc

ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 creat close close_range lseek
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    ftruncate fsync fdatasync fadvise64 umask dup dup2 dup3 pipe pipe2 sendfile copy_file_range
    mmap munmap mremap mprotect madvise msync mincore brk mlock munlock membarrier get_mempolicy set_mempolicy mbind
    fork vfork execve wait4 waitid exit exit_group arch_prctl set_tid_address set_robust_list rseq futex sched_yield
    sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min getcpu getpriority
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall
    alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getgroups getresuid getresgid capget
    getrlimit setrlimit getrusage sysinfo uname getrandom
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd eventfd2
    timerfd_create timerfd_settime sendto recvfrom sendmsg recvmsg shutdown getsockname getsockopt setsockopt
""".split()  # noqa: SIM905
# CUDA listens on an abstract Unix socket as it starts. Nothing may connect to anything.
FOR_CUDA = ["bind", "listen", "memfd_create"]
# Compilers and build tools make these calls and need not have them obeyed. Landlock does not guard a file's mode or
# times, and a process that left its group would escape the signal that ends the group.
IGNORED = ["chmod", "fchmod", "fchmodat", "utimensat", "setpgid", "setsid", "setresuid", "setresgid"]
FCNTL = [0, 1, 2, 3, 4, 5, 1030]  # Duplicate, get and set flags, query a lock; not F_SETOWN, which sends signals.
IOCTL = [0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451]  # TCGETS, TIOCGWINSZ, FIONREAD, FIONBIO, FIO(N)CLEX
SOCKET_IOCTLS = 0x8900  # Among them FIOSETOWN, which sends signals as F_SETOWN does.
# Masks of the flags of `open`, and what they must leave. Landlock does not guard a file that is opened for neither
# reading nor writing, and before version 3 it lets a reader truncate.
ACCESS_MODE = 3
OPEN = [(ACCESS_MODE | os.O_TRUNC, os.O_RDONLY), (ACCESS_MODE, os.O_WRONLY), (ACCESS_MODE, os.O_RDWR)]
PRCTL = [15, 16, 23, 0x53564D41]  # Thread names, reading capabilities, naming a mapping.
NEW_NAMESPACES = 0x7E020000
ALLOW, ERRNO, EQUAL, MASKED = 0x7FFF0000, 0x00050000, 4, 7
INT = 0xFFFFFFFF
SET_SECCOMP, MODE_FILTER = 22, 2
INSTRUCTION_BYTES, OPERAND_AT = 8, 4
OWN_PID = 0x7E57ED1D
"""Stands for the process's own id in a filter that is built before the process exists."""


class Condition(ctypes.Structure):
    """libseccomp's test of one argument."""

    _fields_ = (("argument", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class FilterProgram(ctypes.Structure):
    """A filter as Linux takes it."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


@dataclass(frozen=True)
class Filter:
    """A compiled filter. Compiling takes far longer than loading, so it is done once, before any fork."""

    code: bytes
    pid_offsets: tuple[int, ...]

    def load(self) -> None:
        """Apply it to this process and all that it starts."""
        code = bytearray(self.code)
        for offset in self.pid_offsets:
            struct.pack_into("=I", code, offset, os.getpid())
        program = FilterProgram(len(code) // INSTRUCTION_BYTES, bytes(code))
        checked(libc.prctl(SET_SECCOMP, MODE_FILTER, ctypes.byref(program), 0, 0))


@functools.cache
def library() -> ctypes.CDLL:
    lib = ctypes.CDLL("libseccomp.so.2")
    lib.seccomp_init.restype = ctypes.c_void_p
    return lib


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))


@functools.cache
def compiled(gpu: bool, locks: bool, truncate: bool) -> Filter:
    """The filter for a process that may also use CUDA, lock files, or truncate them by name."""
    lib = library()
    context = ctypes.c_void_p(lib.seccomp_init(ERRNO | errno.EPERM))

    def rule(name: str, *conditions: tuple[int, int, int], action: int = ALLOW) -> None:
        """Each condition is an argument's position, a mask, and what the masked argument must be."""
        number = lib.seccomp_syscall_resolve_name(name.encode())
        if number >= 0:
            array = (Condition * len(conditions))(*(Condition(at, MASKED, *test) for at, *test in conditions))
            _check(lib.seccomp_rule_add_array(context, ctypes.c_uint32(action), number, len(conditions), array))

    for names, allowed in (ALLOWED, True), (FOR_CUDA, gpu), (["flock"], locks), (["truncate"], truncate):
        if allowed:
            for name in names:
                rule(name)
    for name, at in ("open", 1), ("openat", 2):
        for mask, flags in OPEN:
            rule(name, (at, mask, flags))
    if gpu:
        for bit in (1 << place for place in range(8, 16)):  # Any request whose type differs from that of sockets.
            rule("ioctl", (1, bit, ~SOCKET_IOCTLS & bit))
    for name in IGNORED:
        rule(name, action=ERRNO)
    for name, at, values in ("fcntl", 1, FCNTL), ("ioctl", 1, [] if gpu else IOCTL), ("prctl", 0, PRCTL):
        for value in values:
            rule(name, (at, INT, value))
    for name in ["socketpair", "socket"] if gpu else ["socketpair"]:
        for kind in socket.SOCK_STREAM, socket.SOCK_SEQPACKET:  # A datagram needs no connection to reach a listener.
            rule(name, (0, INT, socket.AF_UNIX), (1, 0xF, kind))
    rule("clone", (0, NEW_NAMESPACES, 0))
    rule("clone3", action=ERRNO | errno.ENOSYS)  # Its flags are out of the filter's sight; libc falls back to clone.
    for name in "kill", "tgkill":
        rule(name, (0, INT, OWN_PID))
    for name in "prlimit64", "sched_setaffinity":
        rule(name, (0, INT, 0))
    with os.fdopen(checked(libc.memfd_create(b"filter", 0)), "rb") as file:
        _check(lib.seccomp_export_bpf(context, file.fileno()))
        file.seek(0)
        code = file.read()
    lib.seccomp_release(context)
    operands = range(OPERAND_AT, len(code), INSTRUCTION_BYTES)
    return Filter(code, tuple(at for at in operands if struct.unpack_from("=I", code, at) == (OWN_PID,)))
