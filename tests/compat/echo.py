"""A gpulb with echo workers, for the tests of what operators see."""

import json
import urllib.request

MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"


def write_config(folder, script="", **more):
    command = ["sh", "-c", rf"printf '{MARKUP} \033]0;x\007 from {{gpu}}\n'; {script} exec {{self}} echo-worker"]
    config = {"listen": 0, "admin": {"listen": 0}, "reload": "manual", "upstreams": {"m": {"command": command}}}
    (folder / "config.yaml").write_text(json.dumps(config | more))


def send(gpulb, gpu):
    urllib.request.urlopen(urllib.request.Request(f"http://{gpulb.address}", headers={"x-gpu-affinity": gpu})).close()
