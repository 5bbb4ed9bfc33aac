//! Parses requests in KServe's v2 protocol with Triton's extensions, over HTTP and gRPC.

pub mod memory;

use http::{HeaderMap, Method};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;

use super::change::{Change, Memory};
use super::decoded;
use super::json::{self, Cursor, Stop};
use super::scan::{Facts, LONGEST_NAME, Parameter, Schema};

const SERVICE: &str = "/inference.GRPCInferenceService/";

/// The kind of a request, judged from its head alone.
#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    Other,
    About(String),
    /// With a JSON body. `/generate` has its parameters in the same place as `/infer`.
    Infer(String),
    /// A gRPC message that is scanned chunk by chunk, because it may be large.
    Scan {
        schema: Schema,
        is_stream: bool,
    },
    /// Small, and read whole by [`read_admin`].
    Admin(Admin),
}

/// An admin request. `name` comes from the HTTP path; over gRPC, the name is in the message instead.
#[derive(Debug, PartialEq, Eq)]
pub struct Admin {
    verb: Verb,
    name: Option<String>,
}

impl Admin {
    /// Only a model load can be large, because it may carry the model's files.
    pub fn is_a_load(&self) -> bool {
        self.verb == Verb::Load
    }

    /// Over HTTP, only a CUDA registration needs the body. For other requests, the path has everything.
    pub fn needs_its_body(&self, is_grpc: bool) -> bool {
        is_grpc || self.verb == Verb::Register(Memory::Cuda)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Register(Memory),
    Unregister(Memory),
    CudaStatus,
    Load,
    Unload,
    Set,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Meaning {
    /// Any single worker can answer the request, or report what is wrong with it.
    Plain,
    Change(Change),
    /// Asks for the status of one CUDA region, or of all.
    CudaStatus(Option<String>),
}

pub fn http_route(method: &Method, path: &str) -> Route {
    let segments: Vec<_> = path.strip_prefix("/v2/").unwrap_or_default().splitn(8, '/').collect();
    let admin = |verb, name: Option<&&str>| Route::Admin(Admin { verb, name: name.map(|name| decoded(name)) });
    match (method == Method::POST, segments.as_slice()) {
        (true, ["models", model, .., "infer" | "generate" | "generate_stream"]) => Route::Infer(decoded(model)),
        (true, ["models", model, .., "trace", "setting"]) => admin(Verb::Set, Some(model)),
        (true, ["trace", "setting"] | ["logging"]) => admin(Verb::Set, None),
        (true, ["repository", .., "models", model, "load"]) => admin(Verb::Load, Some(model)),
        (true, ["repository", .., "models", model, "unload"]) => admin(Verb::Unload, Some(model)),
        (_, ["models", "stats"]) => Route::Other,
        (_, ["models", model, ..]) => Route::About(decoded(model)),
        (is_post, [kind @ ("systemsharedmemory" | "cudasharedmemory"), region @ .., verb]) => {
            let memory = if *kind == "cudasharedmemory" { Memory::Cuda } else { Memory::System };
            match (is_post, *verb, region) {
                (true, "register", ["region", name]) => admin(Verb::Register(memory), Some(name)),
                (true, "unregister", [] | ["region", _]) => admin(Verb::Unregister(memory), region.get(1)),
                (false, "status", [] | ["region", _]) if memory == Memory::Cuda => {
                    admin(Verb::CudaStatus, region.get(1))
                }
                _ => Route::Other,
            }
        }
        _ => Route::Other,
    }
}

pub fn grpc_route(path: &str) -> Route {
    let scan = |schema, is_stream| Route::Scan { schema, is_stream };
    let verb = match path.strip_prefix(SERVICE).unwrap_or_default() {
        "ModelInfer" => return scan(Schema::Infer, false),
        "ModelStreamInfer" => return scan(Schema::Infer, true),
        "ModelReady" | "ModelMetadata" | "ModelConfig" | "ModelStatistics" => return scan(Schema::NameAt(&[1]), false),
        "SystemSharedMemoryRegister" => Verb::Register(Memory::System),
        "CudaSharedMemoryRegister" => Verb::Register(Memory::Cuda),
        "SystemSharedMemoryUnregister" => Verb::Unregister(Memory::System),
        "CudaSharedMemoryUnregister" => Verb::Unregister(Memory::Cuda),
        "CudaSharedMemoryStatus" => Verb::CudaStatus,
        "RepositoryModelLoad" => Verb::Load,
        "RepositoryModelUnload" => Verb::Unload,
        "TraceSetting" | "LogSettings" => Verb::Set,
        _ => return Route::Other,
    };
    Route::Admin(Admin { verb, name: None })
}

/// How much of an HTTP body is JSON, if raw tensors follow it.
pub fn json_length(headers: &HeaderMap) -> Option<usize> {
    headers.get("inference-header-content-length")?.to_str().ok()?.trim().parse().ok()
}

pub fn read_infer(json: &[u8]) -> Result<Facts, Stop> {
    fn parameters(cursor: &mut Cursor, facts: &mut Facts, note: fn(&mut Facts, &str, Parameter)) -> Result<(), Stop> {
        cursor.members(|key, cursor| {
            parameter(cursor.value()?).into_iter().for_each(|value| note(facts, key, value));
            Ok(())
        })
    }
    let mut facts = Facts::default();
    Cursor::new(json).members(|key, cursor| match key {
        "parameters" => parameters(cursor, &mut facts, Facts::note_request_parameter),
        "inputs" | "outputs" => cursor.items(|tensor| {
            tensor.members(|key, cursor| match key {
                "parameters" => parameters(cursor, &mut facts, Facts::note_tensor_parameter),
                _ => Ok(()),
            })
        }),
        _ => Ok(()),
    })?;
    Ok(facts)
}

fn parameter(value: &[u8]) -> Option<Parameter> {
    match value {
        // Escapes make a name up to six times as long.
        _ if value.len() > 6 * LONGEST_NAME => None,
        b"true" | b"false" => Some(Parameter::Flag(value == b"true")),
        [b'"', ..] => json::string(value).map(|text| Parameter::Text(text.into())),
        _ => json::integer(value).map(|number| Parameter::Unsigned(number as u64)),
    }
}

#[derive(Message)]
struct Names {
    /// A region's name, a repository's name, or settings.
    #[prost(bytes = "vec", repeated, tag = "1")]
    first: Vec<Vec<u8>>,
}

#[derive(Message)]
struct ModelName {
    #[prost(string, tag = "2")]
    model: String,
}

/// Returns the request's model and meaning. `body` is the JSON, or the gRPC message without its framing.
pub fn read_admin(Admin { verb, name }: Admin, is_grpc: bool, body: &[u8]) -> (Option<String>, Meaning) {
    let is_about_a_model = matches!(verb, Verb::Load | Verb::Unload | Verb::Set);
    let first = || Names::decode(body).ok().map(|mut names| names.first.pop());
    let name = match (is_grpc, is_about_a_model) {
        (false, _) => name,
        (true, true) => ModelName::decode(body).ok().map(|named| named.model),
        // An unreadable message must not be treated as having no name, which would mean "all regions".
        (true, false) => match first() {
            Some(name) => name.map(|name| String::from_utf8_lossy(&name).into_owned()),
            None => return (None, Meaning::Plain),
        },
    };
    let name = name.filter(|name| !name.is_empty());
    let change = match (verb, name.clone()) {
        (Verb::CudaStatus, name) => return (None, Meaning::CudaStatus(name)),
        (Verb::Register(Memory::System), Some(name)) => Some(Change::RegisterSystem(name)),
        (Verb::Register(Memory::Cuda), Some(name)) => {
            memory::device_id(is_grpc, body).map(|id| Change::RegisterCuda(name, id))
        }
        (Verb::Unregister(memory), name) => Some(Change::Unregister(memory, name)),
        (Verb::Load, name) => name.map(Change::Load),
        (Verb::Unload, name) => name.map(Change::Unload),
        // Over gRPC, a request with no settings only reads them.
        (Verb::Set, _) => (!is_grpc || first().flatten().is_some()).then_some(Change::Setting),
        (Verb::Register(_), None) => None,
    };
    (name.filter(|_| is_about_a_model), change.map_or(Meaning::Plain, Meaning::Change))
}

/// The path and the body of the request that unregisters a region.
pub fn unregistering(memory: Memory, region: &str, is_grpc: bool) -> (String, Vec<u8>) {
    let (method, kind) = match memory {
        Memory::System => ("SystemSharedMemoryUnregister", "systemsharedmemory"),
        Memory::Cuda => ("CudaSharedMemoryUnregister", "cudasharedmemory"),
    };
    if is_grpc {
        return (format!("{SERVICE}{method}"), Names { first: vec![region.into()] }.encode_to_vec());
    }
    (format!("/v2/{kind}/region/{}/unregister", utf8_percent_encode(region, NON_ALPHANUMERIC)), Vec::new())
}
