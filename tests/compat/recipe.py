"""Follows a section of docs/recipes.md as a reader would, but on free ports and simulated GPUs."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

from conftest import BINARY, COMPAT, HERE, started

ROOT = HERE.parent.parent
INTRODUCTION, *SECTIONS = (ROOT / "docs/recipes.md").read_text().split("\n## ")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def pattern(expected):
    """A <name> is any number, and the same one wherever it recurs."""
    text = re.escape(expected)
    for name in set(re.findall(r"<(\w+)>", expected)):
        before, _, after = text.partition(f"<{name}>")
        text = rf"{before}(?P<{name}>\d+)" + after.replace(f"<{name}>", f"(?P={name})")
    return text


class Recipe:
    def __init__(self, name, folder):
        (self.section,) = (section for section in SECTIONS if f"-c recipes/{name}/config.yaml" in section)
        self.folder, self.config, self.address = folder, folder / "recipes" / name / "config.yaml", None
        shutil.copytree(ROOT / "recipes" / name, self.config.parent)
        assert self.blocks("yaml")[0] == self.config.read_text(), "the page shows another config than the file's"
        self.config.write_text(self.config.read_text() + "listen: 0\nadmin: {listen: 0}\n")

        for link, target in {"target/compat": COMPAT, "bin/gpulb": BINARY}.items():
            (folder / link).parent.mkdir()
            (folder / link).symlink_to(target)
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def blocks(self, language):
        return blocks(self.section, language)

    def bash(self, script):
        (setup,) = blocks(INTRODUCTION, "sh")
        return ["bash", "-euo", "pipefail", "-c", setup + script]

    @contextmanager
    def running(self, gpus):
        (start,) = self.blocks("sh")
        # With exec, the signal that ends the test reaches gpulb and not a shell.
        with started(self.folder, self.bash(f"exec env {start.strip()} --simulate {gpus}"), self.env) as gpulb:
            self.address = gpulb.address
            yield gpulb

    def shell(self, script):
        if "localhost:8000" in script:
            script = script.replace("localhost:8000", self.address)
        return subprocess.check_output(
            self.bash(script), cwd=self.folder, env=os.environ | self.env, text=True, timeout=180
        )

    def follow(self):
        """Types the `$` lines into one shell, expects the other lines, and gives what each <name> was."""
        lines = "".join(self.blocks("console")).splitlines(keepends=True)
        script = "".join(line[2:] for line in lines if line.startswith("$ "))
        expected = "".join(line for line in lines if not line.startswith("$ "))
        assert script and expected
        printed = self.shell(script)
        match = re.fullmatch(pattern(expected), printed)
        assert match, f"the page says:\n{expected}\nbut the commands printed:\n{printed}"
        return match.groupdict()
