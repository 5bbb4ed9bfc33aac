//! The config's JSON Schema, for editors. It is looser than the reader, which has the last word.

use serde_json::{Map, Value, json};

use super::preset_names;

pub fn schema() -> Value {
    let mut schema = section(top_level());
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "gpulb config".into();
    schema["required"] = json!(["upstreams"]);
    schema["patternProperties"] = json!({"^x-": {"description": "A home for YAML anchors."}});
    schema["definitions"] = json!({
        "variable": {"type": "string", "pattern": r"\$\{"},
        "text": {"type": ["string", "number", "boolean"]},
        // YAML reads a bare {port} as a map.
        "word": {"type": ["string", "number", "boolean", "null", "object"], "maxProperties": 1, "additionalProperties": {"type": "null"}},
        "duration": {"type": ["string", "number"], "pattern": r"^\s*[0-9.]|\$\{", "minimum": 0, "examples": ["250ms", "30s", "5m"]},
        "size": {"type": ["string", "integer"], "pattern": r"^\s*[0-9.]|\$\{", "minimum": 1, "examples": ["64KiB", "2GiB"]},
    });
    schema
}

/// A key's name, shape, default and meaning. The default is empty if there is none.
type Key = (&'static str, Value, &'static str, &'static str);

#[rustfmt::skip]
fn top_level() -> Vec<Key> {
    let (text, duration, size) = (|| named("text"), || named("duration"), || named("size"));
    let tls = vec![
        ("cert", text(), "", "A PEM file with the certificate, then its chain."),
        ("key", text(), "", "A PEM file with its private key."),
        ("client_ca", text(), "", "A PEM file. Clients must then show a certificate that one of these signed."),
    ];
    let upstreams = json!({"type": "object", "minProperties": 1, "additionalProperties": upstream()});
    vec![
        ("listen", one_or_list(text()), "127.0.0.1:8000", "Where clients connect, with HTTP/1.1, HTTP/2 or gRPC."),
        ("admin", section(vec![
            ("listen", text(), "127.0.0.1:8099", "Where health checks, metrics, the API and the dashboard are served."),
            ("token", text(), "", "The bearer token that /api/* needs."),
        ]), "", "The admin port."),
        ("tls", requiring(&["cert", "key"], section(tls)), "", "TLS for the traffic ports."),
        ("api_keys", one_or_list(text()), "", "The bearer tokens of which a request needs one."),
        ("nvml", section(vec![
            ("poll", duration(), "100ms", "How often utilization is read."),
            ("simulate_if_missing", count(0, 64), "0", "Pretend to have this many GPUs if there is no NVML library."),
            ("fatal_xids", one_or_list(count(1, 999)), "", "The Xid errors that take a GPU out."),
        ]), "", "Reading the GPUs."),
        ("affinity", section(vec![
            ("header", text(), "x-gpu-affinity", "The request header that names a GPU."),
            ("mode", choice(&["strict", "prefer"]), "strict", "Whether a request may go to another GPU than it names."),
            ("spill_after", duration(), "20ms", "What moving a request's data to another GPU is taken to cost."),
        ]), "", "Requests that name a GPU."),
        ("limits", section(vec![
            ("body", word_or("unlimited", size()), "2GiB", "Per request; for gRPC, per message."),
            ("headers", size(), "64KiB", "For a request's path and headers together."),
            ("connections", count(1, 1_000_000), "20000", "Open connections from clients."),
            ("header_timeout", duration(), "10s", "For a new connection, and from a request's first byte to its head's end."),
            ("idle_timeout", duration(), "10m", "Between requests."),
            ("stall_timeout", duration(), "2m", "How long a client may hold up a response, or an upload of known length."),
            ("inspect", size(), "64MiB", "How much of a body an `api` may hold to route it."),
        ]), "", "Limits on clients."),
        ("reload", choice(&["watch", "manual"]), "watch", "Whether edits of this file apply by themselves."),
        ("shutdown", section(vec![
            ("delay", duration(), "0s", "Keep accepting this long after readiness fails."),
            ("grace", duration(), "30s", "How long running requests get to finish."),
        ]), "", "On SIGTERM."),
        ("log", section(vec![
            ("format", choice(&["text", "json"]), "text", "Of the lines on standard error."),
            ("level", choice(&["error", "warn", "info", "debug", "trace"]), "info", "Workers' output is at info."),
            ("requests", boolean(), "false", "Whether each request gets a line."),
        ]), "", "The log."),
        ("threads", word_or("auto", count(1, 256)), "auto", "Threads for traffic; auto is one per core, at most 4."),
        ("worker_ports", text(), "20000-29999", "The range that workers' ports come from."),
        ("upstreams", upstreams, "", "Each is one model server, run once per GPU, or a list of running servers."),
    ]
}

#[rustfmt::skip]
fn upstream() -> Value {
    let (text, duration, gpus) = (|| named("text"), || named("duration"), || one_or_list(named("text")));
    let server = requiring(&["url"], section(vec![
        ("url", text(), "", "Such as http://127.0.0.1:9001 or unix:/run/model.sock."),
        ("grpc_url", text(), "", "Where gRPC goes, if not to `url`."),
        ("gpu", gpus(), "", "The GPU of this host that it runs on."),
    ]));
    let mut upstream = section(vec![
        ("command", one_or_list(named("word")), "", "A worker's command line; {port} is where it must listen. No shell runs it."),
        ("servers", one_or_list(server), "", "Instead of `command`: servers that something else runs."),
        ("match", section(vec![
            ("host", text(), "", "The request's Host or :authority."),
            ("path_prefix", text(), "", "The start of its path."),
            ("headers", map_of(text()), "", "Headers with exactly these values."),
            ("models", one_or_list(text()), "", "The model that it is for. This needs an `api`."),
        ]), "", "Which requests it takes; all given must hold."),
        ("protocol", choice(&["http1", "http2"]), "http1", "What {port} speaks for traffic that is not gRPC."),
        ("host_header", choice(&["keep", "worker"]), "keep", "Whose name a worker gets as Host."),
        ("ready", text(), "auto", "The probe: auto, /a/path, grpc, grpc:SERVICE or tcp."),
        ("concurrency", word_or("unlimited", count(1, 1_000_000)), "unlimited", "Requests at once per worker; the rest wait."),
        ("queue", section(vec![
            ("size", count(0, 1_000_000), "1024", "How many requests may wait."),
            ("timeout", duration(), "60s", "How long one may wait."),
        ]), "", "Requests that wait for a worker."),
        ("timeout", word_or("none", duration()), "none", "From a request's arrival to its response's headers."),
        ("balance", choice(&["gpu", "least_requests", "round_robin"]), "gpu", "How a worker is chosen."),
        ("idempotent", boolean(), "false", "Whether a request may be sent again after its worker died."),
        ("drain_timeout", duration(), "10m", "For running requests, before a planned stop."),
        ("api", choice(&["none", "kserve", "openai", "tfserving"]), "none", "What gpulb reads in requests to place them."),
        ("session_header", text(), "x-session-id", "The header that keeps a session on one worker, or none."),
        ("preset", choice(&preset_names()), "", "Defaults for a known server."),
        ("env", map_of(named("word")), "", "Variables to add to gpulb's own."),
        ("workdir", text(), ".", "A relative path starts at this file's folder."),
        ("gpus", gpus(), "all", "Such as 0-3, [0, 2] or a UUID."),
        ("gpus_per_worker", count(1, 512), "1", "2 puts workers on 0,1 and 2,3."),
        ("workers_per_gpu", count(1, 64), "1", "Copies on each GPU or group."),
        ("pin_by", choice(&["index", "uuid"]), "index", "What CUDA_VISIBLE_DEVICES holds."),
        ("cpu_affinity", choice(&["none", "gpu"]), "none", "gpu binds a worker to the cores near its GPU."),
        ("start_timeout", duration(), "10m", "A worker that is not ready for this long is restarted."),
        ("stop_timeout", duration(), "10s", "From SIGTERM to SIGKILL."),
    ]);
    upstream["oneOf"] = json!([{"required": ["command"]}, {"required": ["servers"]}]);
    upstream
}

fn section(keys: Vec<Key>) -> Value {
    let describe = |(name, mut shape, default, meaning): Key| {
        shape["description"] = meaning.into();
        if !default.is_empty() {
            shape["default"] = serde_json::from_str(default).unwrap_or_else(|_| default.into());
        }
        (name.to_owned(), shape)
    };
    let properties: Map<_, _> = keys.into_iter().map(describe).collect();
    json!({"type": ["object", "null"], "properties": properties, "additionalProperties": false})
}

fn requiring(keys: &[&str], mut section: Value) -> Value {
    section["required"] = keys.into();
    section
}

/// Wrapped, since this draft ignores whatever stands beside a `$ref`.
fn named(definition: &str) -> Value {
    json!({"allOf": [{"$ref": format!("#/definitions/{definition}")}]})
}

fn or_variable(shape: Value) -> Value {
    json!({"anyOf": [shape, {"$ref": "#/definitions/variable"}]})
}

fn choice(words: &[&str]) -> Value {
    or_variable(json!({"enum": words}))
}

fn boolean() -> Value {
    or_variable(json!({"enum": [true, false, "true", "false"]}))
}

fn count(least: u32, most: u32) -> Value {
    or_variable(json!({"type": ["integer", "string"], "pattern": "^[0-9]+$", "minimum": least, "maximum": most}))
}

fn word_or(word: &str, shape: Value) -> Value {
    json!({"anyOf": [{"enum": [word]}, shape]})
}

fn one_or_list(item: Value) -> Value {
    json!({"anyOf": [item, {"type": "array", "items": item}]})
}

fn map_of(value: Value) -> Value {
    json!({"type": ["object", "null"], "additionalProperties": value})
}

#[cfg(test)]
mod tests;
