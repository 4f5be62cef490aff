"""A private one-node Slurm on loopback, with two stand-in GPUs."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import free_port, wait_until


def _configuration(folder):
    host, user = socket.gethostname().split(".")[0], getpass.getuser()
    return f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=20
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=20000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextmanager
def slurm_cluster():
    """Yields a function that runs a Slurm command and returns its output."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        (folder / "slurm.conf").write_text(_configuration(folder))
        for index, device in enumerate(("/dev/null", "/dev/zero")):
            (folder / f"gpu{index}").symlink_to(device)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def command(*words, **options):
            return subprocess.run(words, env=environment, capture_output=True, text=True, check=True, **options).stdout

        def daemon(*words):
            process = stack.enter_context(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
            stack.callback(process.terminate)

        command("/usr/sbin/mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        daemon("/usr/sbin/munged", "--foreground", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_until((folder / "munge.sock").exists)
        daemon("/usr/sbin/slurmctld", "-D")
        daemon("/usr/sbin/slurmd", "-D")
        wait_until(lambda: command("sinfo", "--noheader", "--format=%t").strip() == "idle")
        stack.callback(command, "scancel", "--signal=KILL", "--full", "--partition=main")
        yield command
