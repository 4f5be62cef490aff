"""The system calls that a session may make, under either kind of sandbox.

All others fail. So it has no sockets, threads, processes or signals to others, and it cannot change a file's mode,
owner or times. Its folder has no links, and is therefore safe to measure and to delete.
"""

import errno
import fcntl
import mmap
import os
import stat
import termios

from seccompy import Action, ArgCmp, CmpOp, Filter, supported
from seccompy.syscalls import arch

_ALLOWED = """
    read write readv writev pread64 pwrite64 lseek close dup dup3 ftruncate fsync fdatasync recvfrom recvmsg sendto
    fstat newfstatat statx faccessat faccessat2 readlinkat getdents64 getcwd chdir unlinkat renameat
    munmap mremap mprotect brk futex sched_yield sched_getaffinity ppoll pselect6
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend sigaltstack restart_syscall getitimer setitimer
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday times getrusage
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo exit exit_group
""".split()
_ALLOWED_ON_X86 = "stat lstat access readlink unlink rmdir rename dup2 poll select alarm pause time".split()


def session_filter() -> Filter:
    # This also has seccompy look for the C library here. Each fork would otherwise start programs for that.
    if not supported():
        raise OSError("This kernel has no seccomp filters. Use one with CONFIG_SECCOMP_FILTER.")
    x86 = arch() == "x86_64"
    rules = Filter(default=Action.ERRNO | errno.EPERM)
    for name, flags in {"openat": 2, **({"open": 1} if x86 else {})}.items():
        # Before Linux 6.2, Landlock lets a file be emptied by opening it with O_TRUNC but not for writing.
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            empties = ArgCmp(flags, CmpOp.MASKED_EQ, mode | os.O_TRUNC, mask=os.O_ACCMODE | os.O_TRUNC)
            rules.errno(name, errno.EACCES, args=[empties])
        rules.allow(name)
    for name, mode in {"mkdirat": 2, **({"mkdir": 1} if x86 else {})}.items():
        # A folder that its owner may not enter could be neither measured nor deleted.
        rules.allow(name, args=[ArgCmp(mode, CmpOp.MASKED_EQ, stat.S_IRWXU, mask=stat.S_IRWXU)])
    # What is written to a shared mapping would count towards neither the memory nor the folder.
    rules.allow("mmap", args=[ArgCmp(3, CmpOp.MASKED_EQ, 0, mask=mmap.MAP_SHARED)])
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD_CLOEXEC):
        rules.allow("fcntl", args={1: command})
    rules.allow("ioctl", args={1: termios.FIOCLEX})
    rules.errno("ioctl", errno.ENOTTY)
    rules.allow("prlimit64", args={0: 0, 2: 0})  # It may read its own limits.
    for name in _ALLOWED + (_ALLOWED_ON_X86 if x86 else []):
        rules.allow(name)
    _ = rules.program  # Compiled once here, and not in every fork.
    return rules
