"""Runs a compose project where there is no Docker engine.

A service gets the command, environment, user, capabilities, volumes and healthcheck that `docker-compose config` gives
it, in its own network, mount and PID namespaces. The interpreter that runs the tests replaces the image, with the
settings of the Dockerfile's last stage, and Debian's PostgreSQL replaces the postgres image. Restart policies are
ignored. A service's first replica has the service's name, and its second is NAME.2.
"""

import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from graphlib import TopologicalSorter
from pathlib import Path

import psutil

from support.paths import ROOT
from support.waiting import wait_until

HOST = "_host"
"""The user's machine: it has no volume, and reaches only the published ports."""

_SWITCH = "_switch"
_SUBNET = "10.77.0"
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"]
_INSTALLATION = [sys.base_prefix, sys.prefix, ROOT / "src", ROOT / "broker"]


def load_compose_config(*files, env=None):
    """Return the project as Compose resolves it, with `env` as the only variables."""
    command = ["docker-compose", "--env-file", os.devnull, *(f"--file={ROOT / file}" for file in files)]
    output = subprocess.check_output(
        [*command, "config", "--format", "json"], env={"PATH": os.environ["PATH"], **(env or {})}
    )
    return json.loads(output.replace(b"$$", b"$"))  # Compose escapes $ in its output


class Image:
    def __init__(self, dockerfile):
        self.entrypoint, self.owned_directories = [], []
        self.user, self.workdir, self.environment, self.files = "0:0", "/", {}, {}
        for line in dockerfile.read_text().rpartition("\nFROM ")[2].splitlines():
            match shlex.split(line, comments=True):
                case ["USER", user]:
                    self.user = user
                case ["WORKDIR", workdir]:
                    self.workdir = workdir
                case ["ENV", *pairs]:
                    self.environment |= dict(pair.split("=", 1) for pair in pairs)
                case ["COPY", *options, source, target] if not any("--from" in option for option in options):
                    inside = source if target.endswith("/") else ""
                    self.files[Path(self.workdir, target, inside)] = dockerfile.parent / source
        self.environment["PATH"] = f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class PostgresImage:
    def __init__(self):
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
        self.user, self.workdir, self.entrypoint = "0:0", "/", ["/entrypoint.sh"]
        self.environment = {"PATH": f"{programs}:/usr/bin:/bin", "PGDATA": "/var/lib/postgresql/data"}
        self.files = {"/entrypoint.sh": Path(__file__).with_name("postgres-entrypoint.sh")}
        self.owned_directories = [self.environment["PGDATA"]]
        """Directories owned by postgres. Docker gives a new volume the owner of its mount point."""


@contextmanager
def run_compose_project(config, directory, project=ROOT):
    """Start the services of `config` in dependency order. Volumes and logs are kept in `directory`."""
    with ExitStack() as cleanup:
        environment = ComposeEnvironment(config["services"], directory, cleanup, project)
        environment.start_services()
        yield environment


class ComposeEnvironment:
    def __init__(self, services, directory, cleanup, project):
        self._replicas = {
            name: [name, *(f"{name}.{number + 1}" for number in range(1, service.get("deploy", {}).get("replicas", 1)))]
            for name, service in services.items()
        }
        self.services = {replica: services[name] for name, replicas in self._replicas.items() for replica in replicas}
        self._directory = directory
        self._cleanup = cleanup
        self._images = {"depute": Image(project / "Dockerfile"), "postgres": PostgresImage()}
        self._prefix = f"depute-{uuid.uuid4().hex[:8]}"
        self._processes = {}
        self._create_namespaces()

    def start_services(self):
        """Start what is not running, as `docker compose up --wait` does."""
        dependencies = {
            name: {
                replica: dependency
                for target, dependency in service.get("depends_on", {}).items()
                for replica in self._replicas[target]
            }
            for name, service in self.services.items()
        }
        healthy = set()
        for name in TopologicalSorter(dependencies).static_order():
            for other, dependency in dependencies[name].items():
                if dependency["condition"] == "service_healthy" and other not in healthy:
                    self.wait_healthy(other)
                    healthy.add(other)
                elif dependency["condition"] == "service_completed_successfully":
                    assert self._processes[other].wait(60) == 0, self.read_logs(other)
            if not self.is_running(name) and not self.services[name].get("profiles"):
                self.start(name)
        for name, service in self.services.items():
            if "healthcheck" in service:
                self.wait_healthy(name)

    def start(self, name):
        service = self.services[name]
        entrypoint = service.get("entrypoint") or self._get_image(service).entrypoint
        self._processes[name] = self._spawn(name, self._build_sandbox_command(name, entrypoint + service["command"]))

    def stop(self, name):
        """Send SIGTERM, and return the exit status. Docker waits 10 seconds for it."""
        sandbox = self._processes[name]
        psutil.Process(sandbox.pid).children()[0].terminate()
        return sandbox.wait(10)

    def kill(self, name):
        _kill_process_tree(self._processes[name])

    def exec(self, name, *command, env=None, **options):
        """Run a command to completion, as `docker compose exec` does."""
        return subprocess.run(
            self._build_sandbox_command(name, command, env), capture_output=True, text=True, **options
        )

    def is_running(self, name):
        return name in self._processes and self._processes[name].poll() is None

    def is_healthy(self, name):
        assert self.is_running(name), self.read_logs(name)
        kind, *check = self.services[name]["healthcheck"]["test"]
        return self.exec(name, *(["sh", "-c", *check] if kind == "CMD-SHELL" else check)).returncode == 0

    def wait_healthy(self, name):
        wait_until(lambda: self.is_healthy(name), 90)

    def read_logs(self, name):
        return (self._directory / f"{name}.log").read_text()

    def get_volume_path(self, name):
        """Return the directory of a named volume. A new one belongs to root, as under Docker."""
        path = self._directory / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _get_image(self, service):
        return self._images[service.get("image", "depute").partition(":")[0]]

    def _get_namespace(self, name):
        return f"{self._prefix}-{name}"

    def _run_ip(self, name, *commands):
        subprocess.run(
            ["ip", "-n", self._get_namespace(name), "-batch", "-"], input="\n".join(commands).encode(), check=True
        )

    def _create_namespaces(self):
        """Create a network namespace for each service, connected by a bridge without an external route."""
        for name in [_SWITCH, HOST, *self.services]:
            subprocess.run(["ip", "netns", "add", self._get_namespace(name)], check=True)
            self._cleanup.callback(subprocess.run, ["ip", "netns", "delete", self._get_namespace(name)], check=True)
            self._run_ip(name, "link set lo up")
        self._run_ip(_SWITCH, "link add switch up type bridge")
        hosts = ["127.0.0.1 localhost"]
        for number, (name, service) in enumerate(self.services.items(), 1):
            if service.get("network_mode") == "none":
                continue
            peer = f"peer name eth0 netns {self._get_namespace(name)}"
            self._run_ip(_SWITCH, f"link add port{number} up master switch type veth {peer}")
            self._run_ip(name, f"address add {_SUBNET}.{number}/24 dev eth0", "link set eth0 up")
            hosts.append(f"{_SUBNET}.{number} {name.partition('.')[0]}")  # replicas share their service's name
            for port in service.get("ports", []):
                self._publish_port(name, f"{_SUBNET}.{number}", port)
        (self._directory / "hosts").write_text("\n".join(hosts) + "\n")

    def _publish_port(self, name, address, port):
        """Forward a published port from the host's namespace through a Unix socket."""
        pipe = f"{name}-{port['published']}.socket"
        for side, listen, connect in [
            (name, f"UNIX-LISTEN:{pipe}", f"TCP:{address}:{port['target']}"),
            (HOST, f"TCP-LISTEN:{port['published']},bind=127.0.0.1", f"UNIX:{pipe}"),
        ]:
            self._spawn("ports", ["ip", "netns", "exec", self._get_namespace(side), "socat", f"{listen},fork", connect])

    def _spawn(self, log_name, command):
        with (self._directory / f"{log_name}.log").open("a") as log:
            process = subprocess.Popen(command, cwd=self._directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._cleanup.callback(_kill_process_tree, process)
        return process

    def _build_sandbox_command(self, name, command, env=None):
        service = {} if name == HOST else self.services[name]
        image = self._get_image(service)
        environment = {} if name == HOST else image.environment | service.get("environment", {})
        environment |= {"PATH": image.environment["PATH"], **(env or {})}
        user, _, group = service.get("user", image.user).partition(":")
        group = group or pwd.getpwnam(user).pw_gid
        privileges = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--pdeathsig=keep"]
        if service.get("cap_drop") == ["ALL"]:
            added = [f"+{capability.lower()}" for capability in service.get("cap_add", [])]
            privileges += ["--inh-caps=-all", f"--bounding-set={','.join(['-all', *added])}"]
        return [
            *["ip", "netns", "exec", self._get_namespace(name)],
            *["bwrap", "--unshare-pid", "--as-pid-1", "--die-with-parent", *self._build_mount_options(service, image)],
            *["--unshare-uts", "--hostname", name.strip("_")],
            *["--chdir", image.workdir, *privileges],
            *["env", "-i", *(f"{key}={value}" for key, value in environment.items() if value is not None)],
            *command,
        ]

    def _build_mount_options(self, service, image):
        options = ["--dev", "/dev", "--proc", "/proc", "--perms", "1777", "--dir", "/tmp"]
        options += ["--perms", "1777", "--tmpfs", "/dev/shm", "--dir", "/run", "--dir", "/var"]
        options += ["--symlink", "/run", "/var/run"]
        for path in service.get("tmpfs", []):
            options += ["--perms", "1777", "--tmpfs", path.partition(":")[0]]
        for path in filter(os.path.exists, _SYSTEM + _INSTALLATION):
            options += _build_bind_options(path, path)
        for target, source in image.files.items():
            options += _build_bind_options(source, target)
        options += _build_bind_options(self._directory / "hosts", "/etc/hosts")
        for mount in service.get("volumes", []):
            source = self.get_volume_path(mount["source"]) if mount["type"] == "volume" else mount["source"]
            if mount["target"] in image.owned_directories:
                shutil.chown(source, "postgres", "postgres")
            options += _build_bind_options(source, mount["target"], writable=not mount.get("read_only"))
        return options + (["--remount-ro", "/"] if service.get("read_only") else [])


def _build_bind_options(source, target, *, writable=False):
    # By default, bwrap creates a mount's parent directories with access for root only.
    parent_options = [option for parent in reversed(Path(target).parents[:-1]) for option in ("--dir", parent)]
    return [*parent_options, "--bind" if writable else "--ro-bind", source, target]


def _kill_process_tree(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
