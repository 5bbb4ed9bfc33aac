use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::device::Inventory;

fn environment(name: &str) -> Option<String> {
    let known = [("SECRET", "a 'b' {port}"), ("EMPTY", ""), ("TWO", "2"), ("HOME", "/home/a b")];
    known.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
}

fn load(bytes: impl AsRef<[u8]>) -> Result<(Config, Vec<UpstreamPlan>), String> {
    let document = Document::decode("f.yaml", bytes.as_ref())?;
    let config = Config::from_document(&document, Path::new("/etc/gpulb"), &environment);
    let config = config.map_err(|error| document.explain(&error))?;
    let plans = config.plan(&Inventory::simulated(4)).map_err(|error| document.explain(&error))?;
    Ok((config, plans))
}

/// A file whose one upstream has `lines`, the first of them on line 3.
fn upstream(lines: &str) -> String {
    format!("upstreams:\n  m:\n    {}\n", lines.replace('\n', "\n    "))
}

fn launch(worker: &WorkerPlan) -> Launch {
    let Origin::Supervised(config) = &worker.origin else { panic!("not supervised") };
    let ports = BTreeMap::from([("port".into(), 1), ("grpc_port".into(), 2)]);
    worker.launch(config, &Listeners { ports, socket: None, scratch: None }, "/bin/gpulb")
}

fn first_launch(text: impl AsRef<[u8]>) -> Launch {
    launch(&load(text).unwrap().1[0].workers[0])
}

#[test]
fn only_upstreams_is_required() {
    let (config, plans) = load(upstream("command: serve")).unwrap();
    assert_eq!(config.listen, ["127.0.0.1:8000".parse().unwrap()]);
    assert_eq!(config.admin.listen.port(), 8099);
    assert_eq!((config.nvml.poll, config.shutdown.grace), (Duration::from_millis(100), Duration::from_secs(30)));
    assert_eq!(plans[0].config.queue, Queue { size: 1024, timeout: Duration::from_secs(60) });
    assert_eq!(plans[0].workers.len(), 4);
}

#[test]
fn bare_values_reach_the_worker_as_written() {
    let launch = first_launch(upstream(
        "command: [a, 1.10, 007, 0x1F, 1e3, no, null, {port}, {port: null}]\nenv: {V: 3.10, B: True, E: }",
    ));
    assert_eq!(launch.words, ["a", "1.10", "007", "0x1F", "1e3", "no", "null", "1", "1"]);
    let env: Vec<_> = launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(env, ["CUDA_VISIBLE_DEVICES=0", "CUDA_DEVICE_ORDER=PCI_BUS_ID", "PORT=1", "V=3.10", "B=True", "E="]);
}

#[test]
fn a_command_is_split_before_it_is_filled_in() {
    let line = r#"command: a ${SECRET} ${UNSET:-x y} ${EMPTY:-d} $${HOME} {{port}} '{"a":{"b":1}}' '|' -p={grpc_port} {self} '' "#;
    let words =
        ["a", "a 'b' {port}", "x y", "d", "${HOME}", "{port}", r#"{"a":{"b":1}}"#, "|", "-p=2", "/bin/gpulb", ""];
    assert_eq!(first_launch(upstream(line)).words, words);
}

#[test]
fn a_command_may_be_continued_with_backslashes() {
    for style in ["|", ">", ""] {
        let text = upstream(&format!("command: {style}\n  a \\\n    b\\ c ' \\ ' \\\n    d"));
        assert_eq!(first_launch(text).words, ["a", "b c", " \\ ", "d"], "{style}");
    }
}

#[test]
fn a_comment_ends_with_its_line_or_the_config_is_refused() {
    let read = |value: &str| {
        load(upstream(&format!("command: {value}"))).map(|(_, plans)| launch(&plans[0].workers[0]).words.join(" "))
    };
    for value in [
        "|\n  a b#\n  # it's ${UNSET} {odd}\n  '#c'",
        "|\n  a b# \\\n    # --x 1 \\\n    '#c' # last",
        ">\n  a b#\n    # a line with more indentation is not folded\n  '#c'",
        ">\n  a b#\n  '#c'\n  # --x 1\n  # --y 2",
        "\"a b# '#c' # \\\"x\\\"\"",
    ] {
        assert_eq!(read(value).as_deref(), Ok("a b# #c"), "{value}");
    }
    for value in [
        ">\n  sh -c 'a\n  # --x 1\n  --y'",
        ">\n  a\n  # --x 1\n  --y",
        ">-\r\n  a # x\r\n  # z\r\n  --y\r",
        "\"a\n  # --x\n  --y\"",
    ] {
        assert!(read(value).is_err_and(|error| error.contains("line 3") && error.contains('|')), "{value}");
    }
}

#[test]
fn a_leading_tilde_is_the_home_folder_in_words_and_paths() {
    let text =
        upstream("command: ~/a ~/'b c' '~/d' e~/ {port}~/\nenv: {CACHE: ~/f}\nworkdir: ~/g\nstop_command: [~/h]");
    let (config, plans) = load(text).unwrap();
    let (launch, workers) = (launch(&plans[0].workers[0]), config.upstreams[0].workers.supervised().unwrap());
    assert_eq!(launch.words, ["/home/a b/a", "/home/a b/b c", "~/d", "e~/", "1~/"]);
    assert_eq!((&*launch.env[3].1, &*workers.workdir.value), ("/home/a b/f", Path::new("/home/a b/g")));
    assert_eq!(plans[0].workers[0].stop_words(workers, &Listeners::default(), ""), ["/home/a b/h"]);
}

#[test]
fn commands_that_will_not_do_what_they_seem_to_get_a_warning() {
    let stop = "\nstop_command: docker rm -f x";
    for (lines, advice) in [
        ("command: a $HOME/m", "${HOME}"),
        ("command: a --model=~/m", "${HOME}"),
        ("command: a\nenv: {CACHE: $HOME/c}", "${HOME}"),
        ("command: env CUDA_VISIBLE_DEVICES=0 a", "same GPU"),
        ("command: sh -c 'export CUDA_VISIBLE_DEVICES=\"1\"; a'", "same GPU"),
        ("command: env -u CUDA_VISIBLE_DEVICES a", "same GPU"),
        ("command: a --main-gpu 1", "no device 1"),
        ("command: a --device CUDA1", "no device 1"),
        (&format!("command: docker run --gpus all --name x{{gpu}} i{stop}"), "device={gpu_uuid}"),
        (&format!("command: docker run -d --gpus device={{gpu}} i{stop}"), "foreground"),
        ("command: a --cuda-device 0", "same GPU"),
        ("command: a --device=cuda:{gpu}", "cuda:0"),
        (&format!("command: docker run --gpus all i{stop}"), "device={gpu_uuid}"),
        ("command: docker run --gpus device={gpu} i", "stop_command"),
        ("command: a\npreset: vllm\nworkers_per_gpu: 2", "--gpu-memory-utilization"),
        ("command: sh -c 'a $HOME'", ""),
        ("command: env CUDA_VISIBLE_DEVICES={gpu} a --device cuda:0 '$name'\nenv: {MY_KEY: a$BC}", ""),
        (&format!("command: docker run --gpus device={{gpu}} -e CUDA_VISIBLE_DEVICES=0 i{stop}"), ""),
        ("command: a --gpu_memory_utilization=0.4\npreset: vllm\nworkers_per_gpu: 2", ""),
    ] {
        let warnings = load(upstream(lines)).unwrap().0.upstreams.remove(0).warnings;
        assert_eq!(warnings.len(), usize::from(!advice.is_empty()), "{lines}: {warnings:?}");
        assert!(warnings.iter().all(|warning| warning.message.contains(advice)), "{lines}: {warnings:?}");
    }
}

#[test]
fn what_people_are_shown_holds_no_variable_and_no_env() {
    let (_, plans) = load(upstream("command: a --key ${SECRET} 'b c' {port} {gpu}\nenv: {K: hunter2}")).unwrap();
    assert_eq!(plans[0].workers[3].describe(""), "CUDA_VISIBLE_DEVICES=3 a --key ${SECRET} 'b c' {port} 3");
    let (_, plans) = load(upstream("command: a\nmatch: {path_prefix: '/${TWO}/'}")).unwrap();
    assert_eq!(plans[0].config.matches.describe(), "paths under /${TWO}/");
}

#[test]
fn groups_keep_the_order_given_and_workers_are_numbered() {
    let text = upstream("command: a {gpu} {worker}\ngpus: [0, 2, 1, 3]\ngpus_per_worker: ${TWO}\nworkers_per_gpu: 2");
    let lines: Vec<_> = load(text).unwrap().1[0].workers.iter().map(|worker| launch(worker).words.join(" ")).collect();
    assert_eq!(lines, ["a 0,2 0", "a 0,2 1", "a 1,3 2", "a 1,3 3"]);
}

#[test]
fn files_load_the_same_however_they_were_saved() {
    let plain = "threads: 2\nupstreams:\n  m:\n    command: a {gpu}\n    gpus: [2]\n";
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spaced =
        "---\n'threads ' : ' 2 '  \nadmin:\nupstreams:\n  m:\n    command:   a   {gpu}  \n    gpus: ' CUDA:2 '";
    for bytes in [format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(), utf16, spaced.into()] {
        assert_eq!(load(&bytes).unwrap().0.threads, Some(2));
        assert_eq!(first_launch(bytes).words, ["a", "2"]);
    }
}

#[test]
fn merged_keys_yield_to_own_ones_and_to_earlier_sources() {
    let text = "x-a: &a {command: one, gpus: [1], match: {host: a}}\nupstreams:\n  a: *a\n  b: &b {command: two, gpus: [2], match: {host: b}}\n  \
                c:\n    match: {host: c}\n    <<: [*b, *a]\n    command: three {gpu}\n";
    assert_eq!(launch(&load(text).unwrap().1[2].workers[0]).words, ["three", "2"]);
}

#[test]
fn the_most_conditions_win_then_the_longest_prefix_then_the_alphabet() {
    let matches = [
        ("rest", "{}"),
        ("b", "{host: x}"),
        ("a", "{headers: {x: 1}}"),
        ("short", "{path_prefix: /v}"),
        ("long", "{path_prefix: /v1/}"),
        ("two", "{headers: {x: 1, y: 2}}"),
    ];
    let lines: String =
        matches.iter().map(|(name, rule)| format!("  {name}: {{command: a, match: {rule}}}\n")).collect();
    let names: Vec<_> = load(format!("upstreams:\n{lines}")).unwrap().0.upstreams.into_iter().map(|u| u.name).collect();
    assert_eq!(names, ["two", "long", "short", "a", "b", "rest"]);
}

#[test]
fn an_error_names_the_line_the_key_and_what_would_work() {
    let with_command = |line: &str| upstream(&format!("command: a\n{line}"));
    let top = |line: &str| format!("{}{line}\n", upstream("command: a"));
    for (text, place, advice) in [
        (upstream("comand: a"), "line 3: upstreams.m.comand:", "did you mean `command`?"),
        (with_command("deep_probe: health"), "line 4: upstreams.m.deep_probe:", "/health_generate"),
        (with_command("abandoned: true"), "line 4: upstreams.m.abandoned:", "finish"),
        (upstream("command: a {prot}"), "line 3: upstreams.m.command:", "did you mean `port`?"),
        (upstream("command:\n- a\n- ${UNSET}"), "line 5: upstreams.m.command[1]:", "${UNSET:-default}"),
        (upstream("command: cd x && a"), "line 3: upstreams.m.command:", "sh -c"),
        (upstream("command: A=1 a"), "line 3: upstreams.m.command:", "under `env`"),
        (upstream("command: CUDA_VISIBLE_DEVICES=1 a"), "line 3: upstreams.m.command:", "`gpus`"),
        (upstream("command: a 'b"), "line 3: upstreams.m.command:", "never closed"),
        (upstream("command: {self} a"), "line 3", "needs quotes"),
        (upstream("command: a\u{a0}b"), "line 3: upstreams.m.command:", "no-break space"),
        (upstream("command:\u{a0}a\ngpus: 0"), "line 3", "no-break space"),
        (upstream("command: a --port=$PORT"), "line 3: upstreams.m.command:", "write {port}"),
        (upstream("servers: ['http://a']"), "line 3: upstreams.m.servers[0]:", "`url: …`"),
        (with_command("stop_command: b {grpc_port}"), "line 4: upstreams.m.stop_command:", "names it too"),
        (with_command("metrics: '{metrics_port}/metrics'"), "line 4: upstreams.m.metrics:", "`command` or `env`"),
        (with_command("metrics: metrics"), "line 4: upstreams.m.metrics:", "/metrics"),
        (with_command("worker_headers: {Host: a}"), "line 4: upstreams.m.worker_headers.Host:", "host_header"),
        (with_command("unqueued_paths: [health]"), "line 4: upstreams.m.unqueued_paths[0]:", "/v1/"),
        (top("cors: {origins: [chat.example]}"), "line 4: cors.origins[0]:", "https://chat.example"),
        (top("cors: {origins: []}"), "line 4: cors.origins:", "\"*\""),
        (top("trusted_proxies: [localhost]"), "line 4: trusted_proxies[0]:", "10.0.0.0/8"),
        (
            top("api_keys:\n- {name: a, key: k1}\n- {name: a, key: k2}"),
            "line 6: api_keys[1]:",
            "two keys have the name",
        ),
        (top("api_keys:\n- {name: key-1, key: k1}\n- k2"), "line 6: api_keys[1]:", "two keys have the name"),
        (top("api_keys:\n- k1\n- {name: a, key: k1}"), "line 6: api_keys[1]:", "same secret as `key-1`"),
        (top("api_keys:\n- name: a\n  key: k\n  weight: 0"), "line 7: api_keys[0].weight:", "priority: low"),
        (top("api_keys:\n- name: a\n  key: k\n  upstreams: [m, mm]"), "line 7: api_keys[0].upstreams[1]:", "`m`?"),
        (top("api_keys:\n- name: a\n  key: k\n  wieght: 1"), "line 7: api_keys[0].wieght:", "`weight`?"),
        (top("api_keys:\n- name: a\n  hunter2: b"), "line 6: api_keys[0]:", "{name: NAME, key: SECRET}"),
        (top("api_keys:\n- name: a\n- key: k"), "line 5: api_keys[0]:", "`key` is required"),
        (top("api_keys:\n- name:\n"), "line 5: api_keys[0]", "no value"),
        (top("---"), "f.yaml", "`---`"),
        (upstream("gpus: all"), "line 2: upstreams.m:", "`command`"),
        (with_command("gpus: 4"), "line 4: upstreams.m.gpus:", "0-3 for 4 GPUs, or gpu:4"),
        (with_command("gpus: [0, 7]"), "line 4: upstreams.m.gpus:", "no GPU 7; the usable GPUs are 0,1,2,3"),
        (with_command("gpus_per_worker: 3"), "line 4: upstreams.m.gpus_per_worker:", "multiple of 3"),
        (with_command("env:\n  A: 1\n  A: 2"), "line 6: upstreams.m.env.A:", "repeated"),
        (with_command("env: {CUDA_VISIBLE_DEVICES: 0}"), "line 4: upstreams.m.env.CUDA_VISIBLE_DEVICES:", "`gpus`"),
        (with_command("start_timeout: soon"), "line 4: upstreams.m.start_timeout:", "250ms"),
        (with_command("start_timeout: 1e300"), "line 4: upstreams.m.start_timeout:", "250ms"),
        (with_command("stop_timeout:"), "line 4: upstreams.m.stop_timeout:", "no value"),
        (with_command("api: triton"), "line 4: upstreams.m.api:", "one of: none, kserve"),
        (with_command("concurrency: 0"), "line 4: upstreams.m.concurrency:", "`unlimited`"),
        (with_command("ready: health"), "line 4: upstreams.m.ready:", "/health"),
        (with_command("match: {path_prefix: /v1/*}"), "line 4: upstreams.m.match.path_prefix:", "no wildcard"),
        (upstream("servers: [{url: 'ftp://a'}]"), "line 3: upstreams.m.servers[0].url:", "http://"),
        (upstream("servers: [{url: 'http://a:99999'}]"), "line 3: upstreams.m.servers[0].url:", "http://"),
        (upstream("servers: [{url: 'http://a'}]\ngpus: all"), "line 4: upstreams.m.gpus:", "not to `servers`"),
        (top("  n: {command: b}"), "line 4: upstreams.n:", "`m` has the same `match`"),
        (top("listen: 0.0.0.0:8099"), "line 4: listen:", "admin"),
        (top("admin: {token: '${EMPTY}'}"), "line 4: admin.token:", "empty"),
        (top("nvml: {poll: 100}"), "line 4: nvml.poll:", "a bare number is seconds"),
        (top("threads: 0"), "line 4: threads:", "`auto`"),
        (top("\tthreads: 1"), "line 4", "not tabs"),
        ("# nothing\n".to_owned(), "f.yaml: upstreams:", "command: python"),
        (top(&"#".repeat(1 << 20)), "f.yaml:", "1 MiB"),
    ] {
        let error = load(&text).err().unwrap_or_else(|| panic!("accepted: {text}"));
        assert!(error.contains(place) && error.contains(advice), "{error}");
    }
}

#[test]
fn a_secret_that_looks_like_a_slip_gets_a_warning() {
    for (entry, advice) in [
        ("- name:a\n  key:hunter2", Some("a space after each colon")),
        ("- {name: a, key: $KEY}", Some("${NAME}")),
        ("- hunter2\n  hunter3", Some("dash")),
        ("- $2b$10$hunter2", None),
    ] {
        let mut config = load(format!("api_keys:\n{entry}\n{}", upstream("command: a"))).unwrap().0;
        let warning = config.api_keys.remove(0).warning.map(|warning| warning.message);
        assert_eq!(warning.map(|text| advice.is_some_and(|it| text.contains(it))), advice.map(|_| true), "{entry}");
    }
}

#[test]
fn aliases_cannot_blow_a_small_file_up() {
    let mut text = format!("a0: &a0 {}\n", "x".repeat(100_000));
    for level in 1..10 {
        text += &format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9));
    }
    assert!(load(&text).is_err() && load("a: &a [*a]").is_err());
}

#[test]
fn deep_nesting_is_refused_at_its_limit_and_brackets_in_text_are_not() {
    for (opening, count) in [("[", 200), ("[", 200_000), ("{a: ", 200_000), ("['a]', ", 100_000), ("[ # ]\n", 100_000)]
    {
        assert!(load(opening.repeat(count)).is_err_and(|error| error.contains("more than 128 deep")), "{opening}");
    }
    let brackets = "[".repeat(2000);
    assert!(load(upstream(&format!("command: [a, 'it''s {brackets}', \"\\\"{brackets}\"] # {brackets}"))).is_ok());
}

#[test]
fn flags_get_the_checks_of_a_file_and_errors_name_the_flag() {
    let read = |gpus: &[&str]| {
        let flags =
            Flags { gpus: gpus.iter().map(|g| g.to_string()).collect(), command: vec!["a".into()], ..Flags::default() };
        let plans =
            flags.to_config(Path::new("/"), &environment).and_then(|config| config.plan(&Inventory::simulated(4)));
        plans.map(|plans| plans[0].workers.len()).map_err(|error| Flags::explain(&error))
    };
    assert_eq!((read(&["1", "3"]), read(&["0"]), read(&[])), (Ok(2), Ok(1), Ok(4)));
    assert!(read(&["3"]).unwrap_err().starts_with("--gpus: 3 could be a count"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn any_text_in_a_variable_is_exactly_one_argument(value in "[^\\x00]*") {
        let document = Document::decode("f", upstream("command: a \"<${V}>\" b").as_bytes()).unwrap();
        let config = Config::from_document(&document, Path::new("/"), &|_| Some(value.clone())).unwrap();
        let words = launch(&config.plan(&Inventory::simulated(1)).unwrap()[0].workers[0]).words;
        prop_assert_eq!(words, ["a".to_owned(), format!("<{value}>"), "b".to_owned()]);
    }

    #[test]
    fn a_mangled_file_loads_or_is_refused_by_name(at in 0..100_usize, junk in "[-:&*!{}$'\"\\[\\]<,~#|é0-9a \n\t]{1,6}") {
        let mut text = upstream("command: a '{port}' ${TWO:-1}\nenv: &e {A: 1}\ngpus: 0-1\nmatch: {headers: {<<: *e}}\nready: /x");
        text.insert_str(at, &junk);
        if let Err(error) = load(text) {
            prop_assert!(error.starts_with("f.yaml"));
        }
    }
}
