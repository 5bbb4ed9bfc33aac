"""The dashboard in Chromium."""

import http.client
import json
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from conftest import BINARY, HERE, started
from echo import MARKUP, send, write_config
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
GIB = 1 << 30
ECHO = "{self} echo-worker"
ABOVE_ZERO = re.compile("[1-9]")
# Its path says what it does: /hold answers once the file `go` exists, and /fail answers 500.
WORKER = """
import http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        while self.path == "/hold" and not os.path.exists("go"):
            time.sleep(0.02)
        self.send_error(500 if self.path == "/fail" else 404)
http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
expect.set_options(timeout=60_000)


@pytest.fixture
def gpulb(tmp_path):
    write_config(tmp_path)
    with started(tmp_path, [BINARY, "run", "--simulate", "3"], {}) as gpulb:
        yield gpulb


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "this needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def opened(browser, gpulb):
    """Fails the test if the page throws, breaks its content policy, or asks another host for anything."""
    page, faults, origin = browser.new_page(), [], f"http://{gpulb.admin}/"
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type != "error" or "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    page.goto(origin)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser, gpulb):
    with opened(browser, gpulb) as page:
        yield page


@pytest.fixture
def host(browser, tmp_path):
    """Starts gpulb on the stand-in NVML library, and opens its page."""

    def start(gpus, upstreams, **more):
        subprocess.run([HERE.parent / "stand_ins/build", tmp_path], check=True)
        (tmp_path / "count").write_text(str(gpus))
        (tmp_path / "total").write_text(str(80 * GIB))
        write_config(tmp_path, upstreams=upstreams, **more)
        env = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_GPUS": str(tmp_path)}
        gpulb = stack.enter_context(started(tmp_path, [BINARY, "run"], env))
        return gpulb, stack.enter_context(opened(browser, gpulb))

    with ExitStack() as stack:
        yield start


def press(page, name, agree=True):
    """Returns the question that the button has asked, if any."""
    questions = []

    def answer(dialog):
        questions.append(dialog.message)
        dialog.accept() if agree else dialog.dismiss()

    page.on("dialog", answer)
    page.get_by_role("button", name=name, exact=True).click()
    page.remove_listener("dialog", answer)
    return "".join(questions)


def request(gpulb, path="/", **headers):
    """Returns the connection, with the request sent."""
    connection = http.client.HTTPConnection(gpulb.address)
    connection.request("GET", path, headers=headers)
    return connection


def cell(page, table, key, title):
    return page.locator(f"#{table} [data-key={json.dumps(key)}] [data-title='{title}']")


def test_the_dashboard_shows_traffic_its_reason_and_its_history(page, gpulb):
    rows = page.locator("#gpus tbody tr")
    expect(rows).to_have_count(3)
    expect(page.locator("#summary")).to_contain_text("3 simulated GPUs")
    send(gpulb, "1")
    expect(rows.nth(1)).to_contain_text("100% client asked for it")
    expect(rows.nth(1).locator("path.own")).to_have_attribute("d", re.compile("^M.*L"))
    expect(rows.nth(0)).not_to_contain_text("asked")


def test_output_failures_and_config_errors_stay_text(page, gpulb, tmp_path):
    expect(page.locator("#lines")).to_contain_text(rf"{MARKUP} \u{{1b}}]0;x\u{{7}} from 0")
    page.get_by_label("Only GPU").fill("2")
    expect(page.locator("#lines")).to_contain_text("from 2")
    expect(page.locator("#lines")).not_to_contain_text("from 0")
    gpulb.crash(2)
    expect(page.locator("#failures")).to_contain_text(MARKUP)

    write_config(tmp_path, **{MARKUP: 1})
    page.get_by_role("button", name="Reload config", exact=True).click()
    expect(page.locator("#config-error")).to_contain_text(MARKUP)
    expect(page.locator("#results")).to_contain_text("unknown key")
    assert (page.locator("img, b").count(), page.title()) == (0, "gpulb")
    write_config(tmp_path)
    page.get_by_role("button", name="Reload config", exact=True).click()
    expect(page.locator("#config-error")).to_be_hidden()


def test_names_stay_text_whatever_the_config_reader_lets_through(host):
    def with_markup(route):
        route.fulfill(body=route.fetch().text().replace("MARK", MARKUP))

    upstreams, keys = {"MARK": {"command": ECHO, "workers": "0-1"}}, [{"name": "MARK", "key": "team-key"}]
    gpulb, page = host(1, upstreams, api_keys=keys)
    page.route(re.compile("/api/(status|usage)"), with_markup)
    assert request(gpulb, **{"x-api-key": "team-key"}).getresponse().status == 200
    for table in ("gpus", "upstreams", "keys", "timeline"):
        expect(page.locator(f"#{table}")).to_contain_text(MARKUP)
    assert (page.locator("img, b").count(), page.title()) == (0, "gpulb")
    page.unroute_all(behavior="wait")


def test_the_buttons_ask_first_and_each_result_stays_until_it_is_closed(page, gpulb):
    assert "Warning" not in press(page, "Drain GPU 0", agree=False)
    press(page, "Drain GPU 1")
    expect(page.locator("#results pre")).to_have_text(["drained GPU 1"])
    assert [worker["state"] for worker in gpulb.workers()] == ["ready", "stopped", "ready"]
    press(page, "Undrain GPU 1")
    press(page, "Restart GPU 2")
    expect(page.locator("#results pre")).to_have_text(["restarted 1 worker", "undrained GPU 1", "drained GPU 1"])
    assert [worker["restarts"] for worker in gpulb.workers()] == [0, 1, 1]
    press(page, "Close the result of Undrain GPU 1")
    expect(page.locator("#results pre")).to_have_text(["restarted 1 worker", "drained GPU 1"])
    page.keyboard.press("Escape")
    expect(page.locator("#results pre")).to_have_text(["drained GPU 1"])


def test_the_dashboard_asks_for_a_token_and_says_when_it_is_stale(page, gpulb, tmp_path):
    write_config(tmp_path, admin={"listen": 0, "token": "sésame"})
    assert gpulb.command("reload").wait() == 0
    for token, place, text in [("sé\0same", "#trouble", "Wrong token"), ("sésame", "#ready.good", "ready")]:
        expect(page.locator("#login")).to_be_visible()
        page.get_by_label("Admin token").evaluate("(field, token) => field.value = token", token)
        press(page, "Open")
        expect(page.locator(place)).to_contain_text(text)
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#reload")).to_be_focused()
    page.set_viewport_size({"width": 1280, "height": 300})
    page.locator("#lines").scroll_into_view_if_needed()
    page.context.set_offline(True)
    expect(page.locator("#trouble")).to_contain_text("no longer current")
    expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)
    expect(page.locator("h1")).not_to_be_in_viewport()


def test_a_gpu_is_draining_until_its_request_ends_and_the_last_worker_gets_a_warning(host, tmp_path):
    keys = [{"name": "team", "key": "team-key"}]
    gpulb, page = host(1, {"m": {"command": ["python3", "-c", WORKER], "concurrency": 1}}, api_keys=keys)
    running, waiting = (request(gpulb, "/hold", **{"x-api-key": "team-key"}) for _ in range(2))
    expect(cell(page, "keys", '"team"', "Waiting now")).to_have_text("1")
    expect(cell(page, "keys", '"team"', "Running now")).to_have_text("1")
    assert request(gpulb, **{"x-api-key": "wrong"}).getresponse().status == 401
    expect(page.locator("#unauthorized")).to_be_visible()
    assert "last ready worker of m" in press(page, "Restart m", agree=False)
    expect(cell(page, "gpus", "0", "Workers")).to_contain_text("1 of 1")
    expect(cell(page, "upstreams", "m", "Limit")).to_have_text("1")
    assert "last ready worker of m" in press(page, "Drain GPU 0")
    state = cell(page, "gpus", "0", "GPU").locator(".state")
    expect(state).to_have_text("draining")
    (tmp_path / "go").touch()
    expect(state).to_have_text("drained")
    assert running.getresponse().status == 404
    waiting.close()
    expect(cell(page, "keys", '"team"', "Requests")).to_have_text(ABOVE_ZERO)


def test_errors_show_by_gpu_and_so_do_requests_that_match_nothing(host):
    gpulb, page = host(2, {"m": {"command": ["python3", "-c", WORKER], "match": {"path_prefix": "/fail"}}})
    expect(page.locator("#gpus")).to_be_visible()
    expect(page.locator("#unrouted")).to_be_hidden()
    sent = [request(gpulb, "/fail", **{"x-gpu-affinity": "1"}), request(gpulb, "/other")]
    assert [connection.getresponse().status for connection in sent] == [500, 404]
    expect(cell(page, "gpus", "1", "Errors/s")).to_have_text(ABOVE_ZERO)
    expect(cell(page, "gpus", "0", "Errors/s")).to_have_text("0")
    expect(page.locator("#unrouted")).to_contain_text("match no upstream")


def test_a_model_is_loaded_and_unloaded_and_shares_the_memory_bar_with_other_jobs(host, tmp_path):
    (tmp_path / "0.used").write_text(str(10 * GIB))
    # Like a model, it takes memory as it starts.
    command = ["sh", "-c", f"echo {30 * GIB} > next && mv next 0.used && exec {ECHO}"]
    _, page = host(1, {"m": {"command": command, "workers": "0-1"}})
    memory, state = cell(page, "gpus", "0", "Memory, GiB"), cell(page, "upstreams", "m", "State")
    expect(state).to_have_text("not loaded")
    expect(memory).to_contain_text("other jobs 10 free")
    press(page, "Load m")
    expect(state).to_have_text("1 of 1 ready")
    expect(memory).to_contain_text("m 20 other jobs 10 free")
    expect(memory.locator(".memory .own")).to_have_css("width", "37.5px")
    press(page, "Unload m")
    expect(state).to_have_text("not loaded")
    expect(page.locator("#timeline tbody tr")).to_have_text([re.compile("stop.*unload"), re.compile("start.*load")])


def test_the_timeline_says_for_which_model_a_copy_is_evicted(host):
    model = {"command": ECHO, "workers": "0-1", "gpu_memory": "60GiB"}
    gpulb, page = host(1, {name: model | {"match": {"host": name}} for name in ("old", "new")})
    assert [request(gpulb, host=name).getresponse().status for name in ("old", "new")] == [200, 200]
    steps = ["startnew0for a request", "stopold0.*evicted to make room for new", "startold0for a request"]
    expect(page.locator("#timeline tbody tr")).to_have_text([re.compile(rf"\d\d:\d\d{step}") for step in steps])


def test_a_model_that_has_no_room_or_does_not_start_shows_why(host, tmp_path):
    (tmp_path / "0.used").write_text(str(70 * GIB))
    large = {"command": ECHO, "workers": "0-1", "gpu_memory": "40GiB", "match": {"host": "large"}}
    broken = {"command": ["sh", "-c", "echo no such model; exit 1"], "workers": "0-1", "gpu_memory": "1GiB"}
    gpulb, page = host(1, {"large": large, "broken": broken})
    assert [request(gpulb, host=name).getresponse().status for name in ("large", "broken")] == [503, 503]
    expect(page.locator("#ready.bad")).to_have_text("ready, except broken, large")
    expect(cell(page, "upstreams", "large", "State")).to_contain_text("needs 40.0 GiB")
    expect(page.locator("#failures")).to_contain_text("no such model")
    expect(page.locator("#timeline .state")).to_have_text(["failure", "start", "failure", "start", "no_room"])
    (tmp_path / "0.used").write_text("0")
    expect(cell(page, "gpus", "0", "Memory, GiB")).to_contain_text("free 80")
    press(page, "Load large")
    expect(cell(page, "upstreams", "large", "State")).to_have_text("1 of 1 ready")


def test_the_timeline_has_each_crash_rollout_and_upgrade_with_its_time(page, gpulb, tmp_path):
    gpulb.crash(1)
    gpulb.crash(1)
    write_config(tmp_path, "true;")
    assert (gpulb.command("reload").wait(), gpulb.command("upgrade").wait()) == (0, 0)
    expect(page.locator("#timeline .state")).to_have_text(["upgrade", "rollout", "failure", "failure"])
    expect(page.locator("#timeline tbody tr").last).to_have_text(re.compile(r"\d\d:\d\d:\d\dfailurem1.*SIGKILL"))


def test_a_restart_in_a_halted_rollout_gives_that_cause(page, gpulb, tmp_path):
    added = {"command": "false", "match": {"path_prefix": "/new"}}
    write_config(tmp_path, upstreams={"m": {"command": ECHO}, "new": added})
    assert gpulb.command("reload").wait() == 1
    expect(page.locator("#timeline")).to_contain_text("halt")
    assert "does not apply the config file" in press(page, "Restart new")
    expect(page.locator("#results pre")).to_contain_text("rollout is halted")


def test_output_goes_on_after_gpulb_has_restarted(browser, tmp_path):
    write_config(tmp_path)
    with ExitStack() as pages:
        with started(tmp_path, [BINARY, "run", "--simulate", "1"], {}) as gpulb:
            page = pages.enter_context(opened(browser, gpulb))
            expect(page.locator("#lines")).to_contain_text("from 0")
            page.context.set_offline(True)
        write_config(tmp_path, "seq 20;", admin={"listen": gpulb.admin})
        with started(tmp_path, [BINARY, "run", "--simulate", "1"], {}):
            page.context.set_offline(False)
            for line in ("20", "1"):
                expect(page.locator("#lines").get_by_text(line, exact=True)).to_have_count(1)


def test_a_filter_that_names_no_gpu_gets_a_message_and_the_page_goes_on(page, gpulb):
    page.get_by_label("Only GPU").fill('"] nonsense')
    expect(page.locator("#log-error")).to_contain_text("is not a GPU name")
    send(gpulb, "1")
    expect(cell(page, "gpus", "1", "Req/s")).to_have_text(ABOVE_ZERO)
    expect(page.locator("#trouble")).to_be_hidden()
    page.get_by_label("Only GPU").fill("")
    expect(page.locator("#lines")).to_contain_text("from 0")
    expect(page.locator("#log-error")).to_be_empty()


def test_the_focus_stays_on_its_button_while_rows_and_labels_change(page, gpulb, tmp_path):
    page.get_by_role("button", name="Drain GPU 1").focus()
    page.once("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Undrain GPU 1", exact=True)).to_be_focused()
    page.get_by_role("button", name="Restart m").focus()
    write_config(
        tmp_path, upstreams={"m": {"command": ECHO, "workers": "1"}, "a": {"command": ECHO, "match": {"host": "a"}}}
    )
    assert gpulb.command("reload").wait() == 0
    expect(page.locator("#upstreams tbody tr")).to_have_count(2)
    expect(page.get_by_role("button", name="Restart m")).to_be_focused()
    names = page.locator("main button").evaluate_all("all => all.map(button => button.ariaLabel)")
    assert len(set(names)) == len(names) == 10


def test_a_large_host_fits_a_phone_and_a_laptop(host):
    names = [f"some-team/a-model-with-a-long-name-{number}" for number in range(12)]
    model = {"command": ECHO, "concurrency": 16}
    upstreams = {name: model | {"gpus": [n], "match": {"host": f"h{n}"}} for n, name in enumerate(names)}
    upstreams[names[11]] |= {"gpus": "all", "workers": "0-1"}
    gpulb, page = host(16, upstreams)
    for headers in [{}, {"x-gpu-affinity": "0"}]:
        assert request(gpulb, host="h0", **headers).getresponse().status == 200
    expect(cell(page, "gpus", "0", "Why here").locator("div")).to_have_text(
        ["50% client asked for it", "50% best choice"]
    )
    for width in (360, 390, 1120, 1280, 1440):
        page.set_viewport_size({"width": width, "height": 800})
        sticks_out = "all => all.filter(it => it.scrollWidth > it.clientWidth + 1).map(it => it.outerHTML.slice(0, 99))"
        assert page.locator("html, .scrolls, td").evaluate_all(sticks_out) == [], width
        for name in ("Restart GPU 15", f"Unload {names[11]}"):
            page.get_by_role("button", name=name).scroll_into_view_if_needed()
            expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=0.9)


def test_the_page_works_with_64_workers_and_200_upstreams(host):
    fixed, pooled = {"command": ECHO}, {"command": ECHO, "workers": "0-1", "gpu_memory": "1GiB"}
    _, page = host(16, {f"m{n}": (fixed if n < 4 else pooled) | {"match": {"host": f"h{n}"}} for n in range(200)})
    expect(page.locator("#summary")).to_contain_text("64 workers")
    expect(page.locator("#upstreams tbody tr")).to_have_count(200)
    press(page, "Load m199")
    expect(cell(page, "upstreams", "m199", "State")).to_have_text("1 of 1 ready")
