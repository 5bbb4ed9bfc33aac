"""The alerts, the dashboard and the autoscaler, against what a running gpulb exports."""

import json
import re

import pytest
import yaml
from tools import BINARY, DEPLOY, HERE, addresses, background, get, run, until

ALERTS = DEPLOY / "monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
CONFIG = """
listen: 0
admin: {listen: 0}
api_keys: [{name: team, key: the-key-of-the-team}]
upstreams:
  echo: {command: "{self} echo-worker", concurrency: 4}
  cold: {command: "{self} echo-worker", match: {path_prefix: /cold}, workers: 0-1}
  full: {command: sleep 600, match: {path_prefix: /full}, queue: {size: 0}}
  late: {command: sleep 600, match: {path_prefix: /late}, queue: {timeout: 10ms}}
  llm: {command: python3 llm.py, match: {path_prefix: /v1}, api: openai, ready: tcp}
"""
# Token counts have no sample until a reply has carried some.
LLM = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"usage": {"prompt_tokens": 3, "completion_tokens": 2}}')
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
MATCHER = r'(\w+)(=~|!=|=)"([^"]*)"'
GROUPING = r"\b(?:by|without) \(([^)]*)\)"


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    (folder / "config.yaml").write_text(CONFIG)
    (folder / "llm.py").write_text(LLM)
    with background(folder / "log", BINARY, "run", "--config", "config.yaml", "--simulate", "1"):
        traffic, admin = addresses(folder / "log")
        key = {"x-api-key": "the-key-of-the-team"}
        assert [get(f"{traffic}/{path}", key)[0] for path in ("", "full", "late")] == [200, 429, 503]
        assert get(f"{traffic}/v1/completions", key, body=b'{"prompt": "hello"}')[0] == 200
        until("all are counted", lambda: get(f"{admin}/metrics")[1].count("\ngpulb_requests_total{") >= 4)
        return get(f"{admin}/metrics")[1]


@pytest.fixture(scope="module")
def exported(metrics):
    """Each metric's labels and their values, with those that Prometheus adds."""
    samples = re.findall(r"^(\w+)(.*)", metrics, re.MULTILINE) + [("up", "")]
    # A simulated GPU has no readings, so these have no sample to show their one label.
    samples += [(name, 'gpu="0"') for name in re.findall(r"^# TYPE (gpulb_gpu_\w+) gauge", metrics, re.MULTILINE)]
    found = {}
    for name, rest in samples:
        for label, _, value in re.findall(MATCHER, rest + 'job="gpulb" instance="host"'):
            found.setdefault(name, {}).setdefault(label, set()).add(value)
    return found


def unknown(query, shown, exported):
    """The metrics, labels and label values in a query that do not exist, and the `shown` labels that it lacks."""
    missing, labels = [], set()
    bare = re.sub(GROUPING, "(", re.sub(r"\[[^]]*]| (?:and|or|unless)(?= )", "", query))
    for name, matchers in re.findall(r"\b([a-z_]\w*)\b(?! *\()(\{[^}]*})?", bare):
        if name not in exported:
            missing.append(name)
            continue
        labels |= exported[name].keys()
        for label, _, pattern in re.findall(MATCHER, matchers):
            values = exported[name].get(label)
            if values is None:
                missing.append(label)
            elif not pattern.startswith("$"):
                missing += [one for one in pattern.split("|") if not any(re.fullmatch(one, each) for each in values)]
    kept = labels
    for grouping in re.finditer(GROUPING, query):
        named = set(re.findall(r"\w+", grouping[1]))
        missing += sorted(named - labels)
        kept = kept & named if grouping[0].startswith("by") else kept - named
    return missing + sorted(set(shown) - kept)


def test_a_wrong_name_would_be_found(exported):
    query = 'sum by (gpu, card) (gpulb_workers{state=~"ready|fine", colour="red"}) and rate(gpulb_nothing[5m])'
    assert unknown(query, ["gpu", "state"], exported) == ["fine", "colour", "gpulb_nothing", "card", "state"]


def test_promtool_accepts_the_metrics(metrics):
    run("promtool", "check", "metrics", stdin=metrics)


def test_the_alerts_fire_when_they_should():
    run("promtool", "check", "rules", "--lint-fatal", ALERTS)
    run("promtool", "test", "rules", HERE / "alerts.yaml")
    tests = yaml.safe_load((HERE / "alerts.yaml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_the_alerts_name_what_exists(exported):
    for rule in RULES:
        shown = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        assert not unknown(rule["expr"], shown, exported), rule["alert"]


def test_the_dashboard_names_what_exists(exported):
    for target in TARGETS:
        shown = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        assert not unknown(target["expr"], shown, exported), target["expr"]
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert not unknown(query, [label], exported), query


def test_the_dashboard_parses(tmp_path):
    variables = {variable["name"] for variable in DASHBOARD["templating"]["list"]}
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    assert set(re.findall(r"\$(\w+)", str(queries))) <= variables
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_autoscaler_and_the_manual_name_what_exists(exported):
    for file in (DEPLOY / "helm/gpulb/templates/hpa.yaml", DEPLOY.parent / "docs/deploy.md"):
        names = set(re.findall(r"gpulb_\w+", file.read_text()))
        assert names and names <= exported.keys(), file
