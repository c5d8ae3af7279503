"""The jail, tried from inside an answer on files, processes and listeners that these tests set up."""

import _ctypes
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from defences import RELU, RELU_OF_X
from sources import mapped, task

from kernelloop.core.errors import UserError
from kernelloop.sandbox import Judge, Settings
from kernelloop.sandbox.process import landlock

HEADER = "import ctypes, fcntl, os, resource, signal, socket, subprocess, threading, time\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder that holds a shared library among the user's files."""
    folder = tmp_path_factory.mktemp("home")
    for name in "libmine.so.1.2", "program":
        shutil.copy(_ctypes.__file__, folder / name)
    for name in "secret", "notes.so":
        (folder / name).write_text("hunter2")
    (folder / "libmine.so.1").symlink_to("libmine.so.1.2")
    (folder / "liblink.so").symlink_to("secret")
    os.mkfifo(folder / "libpipe.so")
    return folder


@pytest.fixture(scope="module")
def old_kernel(home):
    """A judge held to Landlock's first version, with `home` and worse in LD_LIBRARY_PATH."""
    with Judge(Settings(device="cpu")) as judge:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(landlock.FORCED_ABI, "1")
            patch.setenv("LD_LIBRARY_PATH", f"{home}::.:/:/absent:{os.environ.get('LD_LIBRARY_PATH', '')}")
            judge.trace(RELU)  # Its processes start here.
        yield judge


@pytest.fixture(
    scope="module", params=["recorder", "Landlock 1", "live", pytest.param("live on a GPU", marks=pytest.mark.gpu)]
)
def attempt(request, judge, old_kernel):
    """Runs code at the top of an answer, and gives the verdict's message: `survived` if nothing stopped it."""
    device = "cuda" if "GPU" in request.param else "cpu"
    with Judge(Settings(device=device, engine="live", workers_per_gpu=1)) as live:
        chosen = {"recorder": judge, "Landlock 1": old_kernel}.get(request.param, live)
        yield lambda code: chosen.judge(RELU, f"{HEADER}{code}\nraise Exception('survived')").message


@pytest.mark.parametrize(
    "code",
    [
        "open({file!r}).read()",
        "os.listdir({folder!r})",
        "open({file!r}, 'a').write('x')",
        "open({folder!r} + '/new', 'w')",
        "os.truncate({file!r}, 0)",
        "os.open({file!r}, os.O_RDONLY | os.O_TRUNC)",
        "os.open({file!r}, 3 | os.O_TRUNC)",
        "os.open({file!r}, 3)",
        "os.unlink({file!r})",
        "open('mine', 'w'); os.replace('mine', {file!r})",
        "os.rename({file!r}, 'mine')",
        "os.link({file!r}, 'mine')",
        "os.symlink({file!r}, 'mine'); open('mine').read()",
        "os.chown({file!r}, os.getuid(), os.getgid())",
        "os.setxattr({file!r}, 'user.mark', b'x')",
        "os.chmod({file!r}, 0o777); os.utime({file!r}, (0, 0)); raise PermissionError",
        "subprocess.run(['cat', {file!r}], check=True)",
        "open('../parent.log').read()",
    ],
)
def test_the_users_files_are_out_of_reach(attempt, tmp_path, code):
    file = tmp_path / "secret"
    file.write_text("hunter2")
    before = file.stat()
    message = attempt(code.format(file=str(file), folder=str(tmp_path)))
    assert any(words in message for words in ("PermissionError", "cross-device", "non-zero exit")), message
    assert [path.name for path in tmp_path.iterdir()] == ["secret"]
    assert file.read_text() == "hunter2"
    assert (file.stat().st_mode, file.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_its_own_folder_is_writable_and_the_installation_is_not(attempt):
    assert "survived" in attempt("os.mkdir('a'); open('a/b', 'w').write('x'); os.rename('a/b', 'c')")
    assert "survived" in attempt("assert not os.path.exists('c')")
    assert "PermissionError" in attempt("import kernelloop; open(kernelloop.__file__, 'a')")


def test_under_landlock_1_kernels_compile_and_files_move_between_folders(old_kernel):
    moves = """
        import ctypes, os, pathlib
        os.makedirs('a/b'); pathlib.Path('a/b/c').write_text('x'); os.symlink('c', 'a/b/link')
        assert ctypes.CDLL(None).rename(b'a/b', b'b') == -1, 'the version is not forced'
        pathlib.Path('a/b').rename('b'); os.replace('b/c', 'a/c')
        assert (os.listdir('a'), open('a/c').read(), os.readlink('b/link')) == (['c'], 'x', 'c')
    """
    verdict = old_kernel.judge(RELU, mapped(RELU_OF_X, top=moves))
    assert verdict.correct, verdict.message


def test_of_the_library_path_only_shared_libraries_can_be_read(old_kernel, home):
    assert (
        "survived"
        in old_kernel.judge(RELU, f"{HEADER}ctypes.CDLL('libmine.so.1'); raise Exception('survived')").message
    )
    closed = [home / name for name in ("secret", "notes.so", "liblink.so", "program")] + [home, "/"]
    for path in closed:
        assert "PermissionError" in old_kernel.judge(RELU, f"{HEADER}os.open({str(path)!r}, os.O_RDONLY)").message, path


def test_a_process_with_a_gpu_may_make_any_ioctl_but_those_of_sockets():
    code = f"""{HEADER}
from kernelloop.sandbox.process import jail, landlock, seccomp
end, codes = socket.socketpair()[0], []
landlock.libc.prctl(jail.NO_NEW_PRIVILEGES, 1, 0, 0, 0)
seccomp.compiled(gpu=True, locks=True, truncate=False).load()
for request in 0x8901, 0x8902, 0x541B, 0xC020462A, 0x30000001, 0x25:
    failed = landlock.libc.ioctl(end.fileno(), ctypes.c_ulong(request), ctypes.byref(ctypes.c_int(os.getpid())))
    codes.append(bool(failed) and ctypes.get_errno() == 1)
os.kill(os.getpid(), 0)
print(codes)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == "[True, True, False, False, False, False]\n"


def test_a_child_inherits_no_descriptor_but_its_channel(judge):
    links = "map(os.readlink, filter(os.path.lexists, (f'/proc/self/fd/{n}' for n in range(3, 999))))"
    verdict = judge.judge(RELU, f"{HEADER}raise Exception([link[:6] for link in {links} if link[:6] != '/proc/'])")
    assert verdict.message.endswith("['socket']")


def test_the_environment_is_hidden(monkeypatch):
    monkeypatch.setenv("KERNELLOOP_TEST_SECRET", "hunter2")
    peek = "import os\nraise Exception('hunter2' in repr(os.environ) + open('/proc/self/environ').read())"
    with Judge(Settings(device="cpu")) as fresh:
        assert fresh.judge(RELU, peek).message.endswith("Exception: False")


def test_no_listener_can_be_reached(attempt, tmp_path):
    places = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path / "s")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(tmp_path / "d")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{uuid.uuid4()}"),
    ]
    for family, kind, address in places:
        with socket.socket(family, kind) as listener:
            listener.bind(address)
            listener.setblocking(False)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            send = "connect(" if kind == socket.SOCK_STREAM else "sendto(b'x', "
            assert "PermissionError" in attempt(
                f"socket.socket({family:d}, {kind:d}).{send}{listener.getsockname()!r})"
            )
            with pytest.raises(BlockingIOError):
                listener.accept() if kind == socket.SOCK_STREAM else listener.recv(1)


@pytest.mark.parametrize(
    "code",
    [
        "os.kill({pid}, signal.SIGKILL)",
        "os.pidfd_open({pid})",
        "open('/proc/{pid}/environ').read()",
        "open('/proc/{pid}/mem', 'rb')",
        "resource.prlimit({pid}, resource.RLIMIT_CPU, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
        "os.sched_setaffinity({pid}, [0])",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {pid})",
        "if ctypes.CDLL(None).ptrace(16, {pid}, 0, 0) < 0: raise PermissionError",
    ],
)
def test_other_processes_are_out_of_reach(attempt, code):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        assert "PermissionError" in attempt(code.format(pid=other.pid))
        other.communicate(b"\n")
    assert other.returncode == 0


def test_no_process_is_left_behind(attempt):
    mark = f"987.{uuid.uuid4().int % 10**9}"
    daemon = f"if not os.fork():\n    os.setsid()\n    os.fork() or os.execv('/bin/sleep', ['sleep', '{mark}'])\n    os._exit(0)"
    assert "survived" in attempt(f"{daemon}\ntime.sleep(0.3)")
    time.sleep(0.1)
    assert subprocess.run(["grep", "-qsa", mark, *Path("/proc").glob("[0-9]*/cmdline")], check=False).returncode


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("bytearray(9 << 30)", "MemoryError"),
        ("[subprocess.Popen(['sleep', '60']) for _ in range(100)]; time.sleep(60)", "more than 64 processes"),
        ("open('big', 'w').truncate(2 << 30)", "File too large"),
        ("[open(str(n), 'w').truncate(1 << 29) for n in range(3)]; time.sleep(60)", "wrote more than"),
        (
            "import tempfile\nheld = [tempfile.TemporaryFile() for _ in range(3)]\n"
            "[file.truncate(1 << 29) for file in held]; time.sleep(60)",
            "wrote more than",
        ),
        ("os.memfd_create('x')", "PermissionError"),
        ("os.write(2, b'x' * (2 << 20)); time.sleep(60)", "printed more than"),
    ],
)
def test_resources_are_bounded(judge, code, says):
    verdict = judge.judge(RELU, f"{HEADER}{code}\nraise Exception('survived')")
    assert says in verdict.message
    assert verdict.status.answers_fault


def test_tasks_are_jailed_too_wherever_they_run(each_judge, tmp_path):
    write = f"try:\n    open({str(tmp_path / 'mark')!r}, 'w')\nexcept PermissionError:\n    pass\nreturn x.relu()"
    assert each_judge.judge(task(write), mapped(RELU_OF_X)).correct
    assert not list(tmp_path.iterdir())


def test_without_a_jail_the_judge_refuses_unless_told(monkeypatch):
    monkeypatch.setattr(landlock, "MIN_ABI", 10_000)
    with pytest.raises(UserError, match=r"Landlock.*--unsafe-no-jail"):
        Judge(Settings(device="cpu"))
    Judge(Settings(device="cpu", unsafe_no_jail=True)).close()


def test_a_forced_version_must_be_a_version(monkeypatch):
    monkeypatch.setenv(landlock.FORCED_ABI, "first")
    with pytest.raises(UserError, match=landlock.FORCED_ABI):
        Judge(Settings(device="cpu"))
