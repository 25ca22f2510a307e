"""A Debian machine with real systemd, in namespaces and a cgroup of its own. Its only network is its own loopback."""

import secrets
import shutil
import subprocess
import time
from pathlib import Path

import psutil

SUITE = Path(__file__).resolve().parent
PROJECT = SUITE.parents[2]
TOOLS = (PROJECT / ".tools/stacks").resolve()
PATIENCE_S = 600
REBOOT_STATUS = 133
ENVIRONMENT = {"HOME": "/root", "LANG": "C.UTF-8", "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}


def wait_until(condition, what):
    """Return the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.25)
    raise TimeoutError(f"waited {PATIENCE_S} s until {what}")


class Machine:
    """One machine. Its disk is a folder that outlasts it, so that it can boot again."""

    def __init__(self, disk, masked_units):
        self.disk = disk
        self._masked_units = masked_units
        self._cgroup = _own_cgroup() / f"prefill-stacks-{secrets.token_hex(4)}"
        self._process = None
        self._systemd_pid = None

    @property
    def is_on(self):
        return self._cgroup.exists()

    def boot(self):
        """Start the machine, and wait until systemd has started all that it starts at boot."""
        self.disk.mkdir(parents=True, exist_ok=True)
        self._cgroup.mkdir()
        command = ["setpriv", "--pdeathsig", "KILL"]  # so that it cannot outlive the tests
        command += ["unshare", "--mount", "--cgroup", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command += ["bash", SUITE / "boot.sh", TOOLS, self.disk]
        command += [f"systemd.mask={unit}" for unit in self._masked_units]
        with (self.disk / "console.log").open("w") as console:
            self._process = subprocess.Popen(
                _in_cgroup(self._cgroup, command), stdin=subprocess.DEVNULL, stdout=console, stderr=console
            )
        self._systemd_pid = wait_until(self._find_systemd, "systemd starts")
        wait_until(self._has_booted, "the machine has booted")

    def reboot(self):
        """Shut down in good order, as `reboot` does, and boot again."""
        self.attempt("systemctl reboot")  # the shutdown can end this command before it returns
        status = self._process.wait(PATIENCE_S)
        assert status == REBOOT_STATUS, self._console()
        self.cut_power()
        self.boot()

    def cut_power(self):
        """End every process of the machine at once."""
        if not self.is_on:
            return
        (self._cgroup / "cgroup.kill").write_text("1")
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text(), "its processes have ended")
        for events in sorted(self._cgroup.rglob("cgroup.events"), key=lambda path: -len(path.parts)):
            events.parent.rmdir()

    def erase(self):
        """Switch the machine off, and forget all that was installed on it."""
        self.cut_power()
        if self.disk.exists():
            shutil.rmtree(self.disk)

    def attempt(self, script, stdin=""):
        """Run a shell script as the machine's root user. Return its status, and all that it printed as `stdout`."""
        enter = ["nsenter", "--target", str(self._systemd_pid), "--all", "--wdns=/root"]
        shell = ["bash", "-e", "-o", "pipefail", "-c", script]
        (init_scope,) = self._cgroup.glob("*/init.scope")
        print(f"$ {script}")  # pytest shows this if the test fails
        result = subprocess.run(
            _in_cgroup(init_scope, [*enter, *shell]),
            env=ENVIRONMENT,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_S,
        )
        print(result.stdout)
        return result

    def run(self, script, stdin=""):
        """Run a shell script that must succeed, and return what it printed."""
        result = self.attempt(script, stdin)
        assert result.returncode == 0, result.stdout
        return result.stdout.strip()

    def path(self, name):
        """Return the host's path to one of the running machine's files."""
        return Path(f"/proc/{self._systemd_pid}/root{name}")

    def curl(self, *arguments):
        """Return a curl command that is on the machine's network but is not its process, so no shutdown ends it."""
        enter = ["nsenter", "--target", str(self._systemd_pid), "--net"]
        return [*enter, "curl", "--silent", "--noproxy", "*", "--max-time", str(PATIENCE_S), *arguments]

    def _find_systemd(self):
        assert self._process.poll() is None, self._console()
        for init_scope in self._cgroup.glob("*/init.scope"):
            for pid in (init_scope / "cgroup.procs").read_text().split():
                if psutil.Process(int(pid)).name() == "systemd":
                    return int(pid)
        return None

    def _has_booted(self):
        assert self._process.poll() is None, self._console()
        return self.attempt("systemctl is-system-running --wait").stdout.strip() in ("running", "degraded")

    def _console(self):
        return (self.disk / "console.log").read_text(errors="replace")


def _own_cgroup():
    """Return the folder of this process's cgroup v2."""
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    assert mounts, "this suite needs cgroup v2"
    relative = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    return Path(mounts[0], relative)


def _in_cgroup(cgroup, command):
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup, *command]
