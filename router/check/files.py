"""Loads the files that a config names, as the router would when it starts. Nothing is sent or written."""

from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from router.app import require_extras
from router.check.findings import CheckReport, CheckResult, Finding
from router.config import Config
from router.inputs import InputError
from router.keys.file import read_keys
from router.profiles import load_profile


def check_config(config: Config) -> CheckReport:
    """Return the report of `--config-only`. Raises InputError or OSError for a config that cannot be used."""
    require_extras(config)
    check_files(config)
    finding = Finding("config", "settings", CheckResult.OK, "valid, and their files load; no worker was tried")
    return CheckReport(passed=True, workers=[], findings=[finding])


def check_files(config: Config) -> None:
    """Raise InputError or OSError unless this process can load every file that the config names."""
    for profile in profiles_in(config):
        load_profile(profile)
    config.tls.for_clients()
    config.tls.for_workers()
    if config.keys_file:
        read_keys(config.keys_file)
        if not config.keys_file.exists():  # the router would start, and know none of its keys
            raise InputError(f"{config.keys_file}: no such file; `router keys add` makes it")
    if config.valkey:
        for _, certificate in parse_qsl(urlsplit(config.valkey.url.get_secret_value()).query):
            Path(certificate).read_bytes()


def profiles_in(config: Config) -> list[str]:
    """Return the name or path of each profile in the config: the fleet's, the models' and the workers'."""
    of_models = [model.profile for model in config.models.values()]
    of_workers = [endpoint.profile for endpoint in config.workers + config.aggregators]
    return [profile for profile in (config.profile, *of_models, *of_workers) if profile]
