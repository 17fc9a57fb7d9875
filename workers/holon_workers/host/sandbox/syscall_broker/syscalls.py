"""Make system calls by name, and read and answer the calls that seccomp hands to the broker."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_TABLE = """
    open 2 -  creat 85 -  openat 257 56  openat2 437 437  truncate 76 45
    mkdir 83 -  mkdirat 258 34  mknod 133 -  mknodat 259 33  symlink 88 -  symlinkat 266 36
    rmdir 84 -  unlink 87 -  unlinkat 263 35  link 86 -  linkat 265 37
    rename 82 -  renameat 264 38  renameat2 316 276
    chmod 90 -  fchmod 91 52  fchmodat 268 53  fchmodat2 452 452
    chown 92 -  lchown 94 -  fchown 93 55  fchownat 260 54
    utime 132 -  utimes 235 -  futimesat 261 -  utimensat 280 88
    setxattr 188 5  lsetxattr 189 6  fsetxattr 190 7
    removexattr 197 14  lremovexattr 198 15  fremovexattr 199 16
    socket 41 198  socketpair 53 199  bind 49 200  listen 50 201  connect 42 203
    sendto 44 206  sendmsg 46 211  sendmmsg 307 269  setsockopt 54 208
    kill 62 129  tkill 200 130  tgkill 234 131  rt_sigqueueinfo 129 138  rt_tgsigqueueinfo 297 240
    pidfd_send_signal 424 424  setpgid 109 154  prlimit64 302 261  setpriority 141 140
    ioprio_set 251 30  sched_setparam 142 118  sched_setscheduler 144 119
    sched_setaffinity 203 122  sched_setattr 314 274
    shmget 29 194  shmat 30 196  shmctl 31 195  mq_open 240 180  mq_unlink 241 181
    semget 64 190  semop 65 193  semctl 66 191  semtimedop 220 192
    msgget 68 186  msgsnd 69 189  msgrcv 70 188  msgctl 71 187
    add_key 248 217  request_key 249 218  keyctl 250 219
    clone 56 220  clone3 435 435  unshare 272 97  setns 308 268
    io_uring_setup 425 425  bpf 321 280  perf_event_open 298 241  userfaultfd 323 282
    signalfd4 289 74  fanotify_init 300 262  syslog 103 116  setxattrat 463 463  fallocate 285 47
    fcntl 72 25  ioctl 16 29  prctl 157 167  seccomp 317 277  capset 126 91  fstatfs 138 44
    landlock_create_ruleset 444 444  landlock_add_rule 445 445  landlock_restrict_self 446 446
    memfd_create 319 279
"""
"""Each call's name, followed by its numbers on x86_64 and on aarch64 (`-` if it has none)."""
PATH_MAX = 4096
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = 1


def numbers(machine: str) -> dict[str, int]:
    words, column = _TABLE.split(), 1 + (machine == "aarch64")
    pairs = zip(words[::3], words[column::3], strict=True)
    return {name: int(number) for name, number in pairs if number != "-"}


NUMBERS = numbers(os.uname().machine)
_NAMES = {number: name for name, number in NUMBERS.items()}
_libc = ctypes.CDLL(None, use_errno=True)


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def syscall(name: str, *args: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    wide = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    if (result := int(_libc.syscall(NUMBERS[name], *wide))) < 0:
        raise refusal(ctypes.get_errno())
    return result


class Syscall:
    """A system call that a thread of the command is blocked in. It needs exactly one answer."""

    def __init__(self, listener: int) -> None:
        notice = bytearray(80)
        fcntl.ioctl(listener, _RECEIVE, notice)
        fields = struct.unpack("QI4xi12x6Q", notice)
        self._listener, self._id = listener, fields[0]
        self.pid: int = fields[1]
        self.name = _NAMES[fields[2]]
        self.args: tuple[int, ...] = fields[3:]

    def number(self, index: int) -> int:
        """Return an argument as a C `int`, ignoring its upper half as the kernel does."""
        return ctypes.c_int(self.args[index]).value

    def data(self, index: int, size: int, most: int) -> bytes:
        """Return a copy of what an argument points to, since the command can change it."""
        if not 0 <= size <= most:
            raise refusal(errno.EINVAL)
        if len(data := self._read(self.args[index], size)) < size:
            raise refusal(errno.EFAULT)
        return data

    def text(self, index: int) -> bytes:
        text, end, _ = self._read(self.args[index], PATH_MAX).partition(b"\0")
        if not end:
            raise refusal(errno.ENAMETOOLONG if text else errno.EFAULT)
        return text

    def adopt_umask(self) -> None:
        """Take the caller's umask, before the broker creates a file on its behalf."""
        with open(f"/proc/{self.pid}/status", "rb", buffering=0) as status:
            os.umask(int(status.read(200).partition(b"\nUmask:")[2][:5], 8))

    def install(self, descriptor: int, flags: int) -> int:
        """Give the caller a copy of a descriptor and return its number. Only O_CLOEXEC is used."""
        request = struct.pack("QIIII", self._id, 0, descriptor, 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))

    def answer(self, result: int | None, error: int = 0) -> None:
        """Answer the call. With None, the kernel makes it, subject to Landlock."""
        flags = _CONTINUE if result is None else 0
        reply = struct.pack("QqiI", self._id, result or 0, -error, flags)
        try:
            fcntl.ioctl(self._listener, _SEND, reply)
        except FileNotFoundError:  # The caller was killed.
            return
        except InterruptedError:  # The broker was stopped for a moment.
            self.answer(result, error)

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            return b""
        finally:
            os.close(memory)


class Slow:
    """A handler's result for work that may block, which then runs in its own thread."""

    def __init__(self, work: Callable[[], int]) -> None:
        self.work = work


Result = int | Slow | None
"""A call's return value, or None to leave the call to the kernel."""
