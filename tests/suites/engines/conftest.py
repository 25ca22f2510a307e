import os
import sys


def pytest_configure():
    """Starts pytest again in a network with only loopback, since the engines listen on every interface."""
    if not os.environ.get("ENGINES_ISOLATED"):
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
        os.execvpe("unshare", [*unshare, *inside], os.environ | {"ENGINES_ISOLATED": "1"})
