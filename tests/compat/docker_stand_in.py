"""Stands in for `docker run` and `docker rm -f`. As with Docker, the container is no descendant of the command.

With no arguments it is the daemon. All three use the working folder, with one file for each container.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

arguments = sys.argv[1:]
if not arguments:
    running = {}
    try:
        while not Path("shutdown").exists():
            wanted = {file.stem: file.read_text() for file in Path().glob("*.wanted")}
            for name in wanted.keys() - running.keys():
                running[name] = subprocess.Popen([os.environ["GPULB"], "echo-worker", "--port", wanted[name]])
                Path(f"{name}.running").touch()
            for name in running.keys() - wanted.keys():
                running[name].kill()
                running.pop(name).wait()
                Path(f"{name}.running").unlink()
            time.sleep(0.05)
    finally:
        for container in running.values():
            container.kill()
elif arguments[0] == "run":
    name, port = (arguments[arguments.index(flag) + 1] for flag in ("--name", "--port"))
    Path(f"{name}.draft").write_text(port)
    Path(f"{name}.draft").rename(f"{name}.wanted")
    while Path(f"{name}.wanted").exists():
        time.sleep(0.05)
else:
    Path(f"{arguments[-1]}.wanted").unlink()
    while Path(f"{arguments[-1]}.running").exists():
        time.sleep(0.05)
