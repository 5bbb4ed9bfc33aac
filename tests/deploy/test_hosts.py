"""The files for one machine: Docker, Compose, systemd and Slurm."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from tools import BINARY, DEFAULT_DRAIN, DEPLOY, addresses, background, check, get, run, until

DOCKERFILE, UNIT = (DEPLOY / "Dockerfile").read_text(), (DEPLOY / "gpulb.service").read_text()


@pytest.fixture
def path(tmp_path):
    """A PATH with gpulb, and with a vllm that does nothing but answer."""
    (tmp_path / "gpulb").symlink_to(BINARY)
    (tmp_path / "vllm").write_text(f"#!/bin/sh\nexec {shlex.quote(BINARY)} echo-worker\n")
    (tmp_path / "vllm").chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}


def test_the_healthcheck_follows_readiness(tmp_path):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    worker = 'until [ -e loaded ]; do sleep 0.1; done; exec "$0" echo-worker'
    flags = ["--simulate", "1", "--listen", "0", "--admin", "0"]
    with background(tmp_path / "log", BINARY, "run", *flags, "--", "sh", "-c", worker, "{self}"):
        _, admin = addresses(tmp_path / "log")
        env = {"GPULB_ADMIN": admin.removeprefix("http://")}
        run(BINARY, *arguments, env=env, fails=True)
        (tmp_path / "loaded").touch()
        until("it is ready", lambda: get(f"{admin}/readyz")[0] == 200)
        run(BINARY, *arguments, env=env)


def test_the_binary_needs_no_newer_glibc_than_the_dockerfile_says():
    needed = max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", BINARY))))
    assert needed <= int(re.search(r"glibc 2\.(\d+)", DOCKERFILE)[1])


def test_compose_gives_its_config_what_it_needs(path):
    command = ["docker-compose", "--file", DEPLOY / "compose/compose.yaml", "config", "--format", "json"]
    assert "name the model" in run(*command, env={"MODEL": "", "GPULB_ADMIN_TOKEN": "token"}, fails=True)
    service = json.loads(run(*command, env={"MODEL": "org/model", "GPULB_ADMIN_TOKEN": "token"}))["services"]["gpulb"]
    assert Path(service["build"]["context"], service["build"]["dockerfile"]) == DEPLOY / "Dockerfile"

    inside = Path(re.search(r"GPULB_CONFIG=(\S+)", DOCKERFILE)[1])
    (folder,) = (volume["source"] for volume in service["volumes"] if volume["target"] == str(inside.parent))
    config = Path(folder, inside.name)
    plan = check(config, path | {name: value for name, value in service["environment"].items() if value})
    assert all(f"0.0.0.0:{port['target']}" in plan for port in service["ports"])

    assert not re.search("shutdown|stop_timeout", config.read_text())
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service["stop_grace_period"]).groups("0")
    assert 60 * int(minutes) + int(seconds) > DEFAULT_DRAIN


def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / "gpulb.service").write_text(UNIT.replace("/usr/local/bin/gpulb", BINARY))
    # It only warns of a key or a value that it cannot read.
    assert "gpulb.service" not in run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', tmp_path / "gpulb.service")
    assert int(re.search(r"TimeoutStopSec=(\d+)", UNIT)[1]) > DEFAULT_DRAIN


@pytest.mark.parametrize("variable", ["GPULB_API_KEY", "API_KEY"])
def test_the_slurm_script_serves_behind_keys_and_becomes_gpulb(tmp_path, path, variable):
    script, config = DEPLOY / "slurm/gpulb.sbatch", tmp_path / "config.yaml"
    env = path | {"SLURM_JOB_ID": "7", "MODEL": "org/model"}
    check(DEPLOY / "slurm/config.yaml", env | {"GPULB_API_KEY": "key", "GPULB_ADMIN_TOKEN": "token"})

    shipped = (DEPLOY / "slurm/config.yaml").read_text().replace("GPULB_API_KEY", variable)
    config.write_text(shipped + "nvml: {simulate_if_missing: 2}\n")
    with background(tmp_path / "log", "bash", script, config, env=env | {"LISTEN": "127.0.0.1:0"}) as job:
        traffic, admin = addresses(tmp_path / "log")
        assert Path(f"/proc/{job.pid}/exe").samefile(BINARY)
        assert (b"\0API_KEY=" in b"\0" + Path(f"/proc/{job.pid}/environ").read_bytes()) == (variable == "API_KEY")
        keys = tmp_path / "gpulb-7.env"
        assert keys.stat().st_mode & 0o777 == 0o600
        key, token = run("bash", "-c", '. "$0" && printenv API_KEY GPULB_ADMIN_TOKEN', keys).split()
        for url, secret in {traffic: key, f"{admin}/api/status": token}.items():
            assert get(url)[0] == 401
            assert get(url, {"authorization": f"Bearer {secret}"})[0] == 200
    assert job.returncode == 0
    assert int(re.search(r"--signal=B:TERM@(\d+)", script.read_text())[1]) > DEFAULT_DRAIN
