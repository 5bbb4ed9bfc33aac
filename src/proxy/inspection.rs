//! Inspects a request according to the upstream's `api`, to find its model and what it asks for.

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{Method, request};

use super::body_buffer::{BodyBuffer, too_much_to_inspect};
use crate::config::Api;
use crate::fleet::replicas::Call;
use crate::protocol::change::Change;
use crate::protocol::failure::Failure;
use crate::protocol::inflate::Encoding;
use crate::protocol::kserve::{self, Meaning, Route};
use crate::protocol::scan::{Facts, Schema};
use crate::protocol::{grpc, openai, tfserving};
use crate::schedule::Prefix;

/// The start of a prompt is enough to find the worker that has it in cache.
const PROMPT_BYTES: usize = 1 << 20;
/// The size limit for admin requests other than a model load.
const SMALL_CHANGE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Inspection {
    pub model: Option<String>,
    pub intent: Intent,
}

#[derive(Default)]
pub(super) enum Intent {
    #[default]
    Plain,
    /// If `has_more` is true, the unread part of the body may name more regions or sequences.
    Infer {
        facts: Facts,
        has_more: bool,
    },
    Prompt(Prefix),
    ListModels,
    Change(Change, Box<Call>),
    /// A reload replaces all of a server's models, so it goes to the one upstream that serves the models named here.
    Configure(Vec<String>, Box<Call>),
    CudaStatus(Option<String>, Box<Call>),
}

impl Intent {
    pub fn is_broadcast(&self) -> bool {
        matches!(self, Self::Change(..) | Self::Configure(..) | Self::CudaStatus(..) | Self::ListModels)
    }
}

impl Inspection {
    fn about(model: Option<String>) -> Self {
        Self { model, intent: Intent::Plain }
    }

    /// Returns true if the request concerns every upstream of the model group.
    pub fn is_for_all_models(&self) -> bool {
        match &self.intent {
            Intent::ListModels | Intent::CudaStatus(..) => true,
            Intent::Change(..) => self.model.is_none(),
            _ => false,
        }
    }
}

pub(super) struct Inspector<'a> {
    pub head: &'a request::Parts,
    pub is_grpc: bool,
    pub buffer: &'a mut BodyBuffer,
}

impl Inspector<'_> {
    /// A malformed body gives `Intent::Plain`, so that a worker reports the error to the client.
    pub async fn read(&mut self, api: Api, needs_model: bool) -> Result<Inspection, Failure> {
        match api {
            Api::None => Ok(Inspection::default()),
            Api::Kserve => self.kserve(needs_model).await,
            Api::Openai => self.openai(needs_model).await,
            Api::Tfserving => self.tfserving(needs_model).await,
        }
    }

    fn encoding(&self) -> Option<Encoding> {
        Encoding::named(self.head.headers.get(if self.is_grpc { grpc::ENCODING } else { CONTENT_ENCODING }))
    }

    async fn kserve(&mut self, needs_model: bool) -> Result<Inspection, Failure> {
        let (path, encoding) = (self.head.uri.path(), self.encoding());
        match if self.is_grpc { kserve::grpc_route(path) } else { kserve::http_route(&self.head.method, path) } {
            Route::Other => Ok(Inspection::default()),
            Route::About(model) => Ok(Inspection::about(Some(model))),
            Route::Infer(model) => self.infer_over_http(model).await,
            Route::Scan { schema, .. } if schema != Schema::Infer && !needs_model => Ok(Inspection::default()),
            Route::Scan { schema, is_stream } => {
                let (facts, is_complete) = self.buffer.scan(schema, encoding).await?;
                let model = facts.model.clone().filter(|model| !model.is_empty());
                Ok(Inspection { model, intent: Intent::Infer { facts, has_more: is_stream || !is_complete } })
            }
            Route::Admin(admin) => {
                let most =
                    if admin.is_a_load() { self.buffer.limit } else { self.buffer.limit.min(SMALL_CHANGE_BYTES) };
                let call = self.whole(most).await?;
                let message = if admin.needs_its_body(self.is_grpc) {
                    self.buffer.message(self.is_grpc, encoding, most).await?
                } else {
                    Some(Vec::new())
                };
                let Some(message) = message else { return Ok(Inspection::default()) };
                let (model, meaning) = kserve::read_admin(admin, self.is_grpc, &message);
                let intent = match meaning {
                    Meaning::Plain => Intent::Plain,
                    Meaning::Change(change @ Change::RegisterCuda(..)) => {
                        Intent::Change(change, call.with_message(&message).into())
                    }
                    Meaning::Change(change) => Intent::Change(change, call),
                    Meaning::CudaStatus(name) => Intent::CudaStatus(name, call),
                };
                Ok(Inspection { model, intent })
            }
        }
    }

    /// Reads all of the JSON, because the sequence id may come after the tensors.
    async fn infer_over_http(&mut self, model: String) -> Result<Inspection, Failure> {
        let (limit, encoding, json_length) =
            (self.buffer.limit, self.encoding(), kserve::json_length(&self.head.headers));
        if json_length.map_or(self.buffer.least_length(), |length| length as u64) > limit as u64 {
            return Err(too_much_to_inspect(limit));
        }
        let text = self.buffer.text(encoding, json_length.unwrap_or(limit)).await?;
        if json_length.is_none() && !text.is_whole {
            return Err(too_much_to_inspect(limit));
        }
        let facts = kserve::read_infer(&text.bytes).map(|facts| Facts { model: Some(model.clone()), ..facts });
        Ok(Inspection {
            model: Some(model),
            intent: facts.map_or(Intent::Plain, |facts| Intent::Infer { facts, has_more: false }),
        })
    }

    async fn tfserving(&mut self, needs_model: bool) -> Result<Inspection, Failure> {
        let (path, encoding) = (self.head.uri.path(), self.encoding());
        if !self.is_grpc {
            return Ok(Inspection::about(tfserving::model_in_path(path)));
        }
        if path == tfserving::RELOAD_PATH {
            let (limit, call) = (self.buffer.limit, self.whole(self.buffer.limit).await?);
            let message = self.buffer.message(true, encoding, limit).await?.unwrap_or_default();
            return Ok(Inspection {
                model: None,
                intent: Intent::Configure(tfserving::models_in_reload(&message), call),
            });
        }
        match tfserving::schema_of(path).filter(|_| needs_model) {
            Some(schema) => Ok(Inspection::about(self.buffer.scan(schema, encoding).await?.0.model)),
            None => Ok(Inspection::default()),
        }
    }

    async fn openai(&mut self, needs_model: bool) -> Result<Inspection, Failure> {
        let (path, encoding, limit) = (self.head.uri.path(), self.encoding(), self.buffer.limit);
        if needs_model && self.head.method == Method::GET && path.trim_end_matches('/') == openai::MODELS_PATH {
            return Ok(Inspection { model: None, intent: Intent::ListModels });
        }
        let mut query = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        let in_target = openai::model_in_path(path)
            .or_else(|| query.find(|(name, _)| name == "model").map(|(_, model)| model.into_owned()));
        let content_type =
            self.head.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes()).to_ascii_lowercase();
        let is_form = content_type.starts_with(b"multipart/");
        let is_media = ["audio/", "image/", "video/", "application/octet-stream"]
            .iter()
            .any(|kind| content_type.starts_with(kind.as_bytes()));
        if self.is_grpc || is_media || (is_form && !needs_model) {
            return Ok(Inspection::about(in_target));
        }
        let mut most = PROMPT_BYTES.min(limit);
        loop {
            let text = self.buffer.text(encoding, most).await?;
            let found = if is_form { openai::read_form(&text.bytes) } else { openai::read_json(path, &text.bytes) };
            let model = found.model.or(in_target.clone());
            if model.is_some() || !needs_model || text.is_whole || !found.is_incomplete {
                let prefix = Prefix::of(
                    model.as_deref().unwrap_or_default(),
                    found
                        .prompt
                        .into_iter()
                        .map(|part| &text.bytes[part.start..part.end.min(part.start + PROMPT_BYTES)]),
                );
                return Ok(Inspection { model, intent: prefix.map_or(Intent::Plain, Intent::Prompt) });
            }
            if most == limit {
                return Err(too_much_to_inspect(limit));
            }
            most = limit;
        }
    }

    async fn whole(&mut self, most: usize) -> Result<Box<Call>, Failure> {
        let text = self.buffer.text(None, most).await?;
        let call = Call::new(self.head, self.is_grpc, &text.whole(most)?);
        self.buffer.charge(call.size()).await.map(|()| call.into())
    }
}
