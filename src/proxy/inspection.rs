//! Inspects a request according to the upstream's `api`, to find its model and what it asks for.

mod llm;

use http::header::CONTENT_ENCODING;
use http::{Method, request};

use super::body_buffer::{BodyBuffer, too_much_to_inspect};
use crate::config::{self, Api};
use crate::fleet::Caller;
use crate::fleet::replicas::Call;
use crate::protocol::change::Change;
use crate::protocol::failure::Failure;
use crate::protocol::inflate::Encoding;
use crate::protocol::kserve::{self, Meaning, Route};
use crate::protocol::scan::{Facts, Schema};
use crate::protocol::{grpc, is_same_model, tfserving};
use crate::schedule::Prefix;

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
    Prompt(Prompt),
    /// A request for the stored response with this key.
    Stored(u64),
    ListModels(Listing),
    /// Any Ollama can answer it, and it names no model.
    AnyOllama,
    /// It reads or changes the store that Ollama's copies share, so it need not name one of `match.models`.
    Store {
        is_a_change: bool,
    },
    /// `ollama stop`, with the key of its model.
    Unload(u64, Box<Call>),
    Change(Change, Box<Call>),
    /// A reload replaces all of a server's models, so it goes to the one upstream that serves the models named here.
    Configure(Vec<String>, Box<Call>),
    CudaStatus(Option<String>, Box<Call>),
}

#[derive(Default)]
pub(super) struct Prompt {
    pub prefix: Option<Prefix>,
    /// The key of the model, if the worker loads it on demand.
    pub model: Option<u64>,
    /// The key of the stored response that the prompt continues.
    pub previous_response: Option<u64>,
    pub may_be_stored: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listing {
    Openai,
    Ollama,
}

impl Intent {
    pub fn is_broadcast(&self) -> bool {
        matches!(
            self,
            Self::Change(..) | Self::Configure(..) | Self::CudaStatus(..) | Self::ListModels(_) | Self::Unload(..)
        )
    }

    pub fn is_a_change(&self) -> bool {
        matches!(self, Self::Change(..) | Self::Configure(..) | Self::Unload(..) | Self::Store { is_a_change: true })
    }

    /// Whether the request needs, or changes, what one upstream's workers hold.
    pub fn is_tied(&self) -> bool {
        match self {
            Self::Plain | Self::AnyOllama => false,
            Self::Infer { facts, has_more } => *has_more || facts.sequence.is_some() || !facts.regions.is_empty(),
            Self::Prompt(prompt) => prompt.previous_response.is_some(),
            _ => true,
        }
    }

    pub fn stored_response(&self) -> Option<u64> {
        match self {
            Self::Stored(key) => Some(*key),
            Self::Prompt(prompt) => prompt.previous_response,
            _ => None,
        }
    }
}

impl Inspection {
    fn about(model: Option<String>) -> Self {
        Self { model, intent: Intent::Plain }
    }

    pub fn names_a_model_of(&self, config: &config::Upstream) -> bool {
        let is_listed = |model: &String| config.matches.models.iter().any(|it| is_same_model(config.api, it, model));
        self.model.as_ref().is_some_and(is_listed)
    }

    /// False if the request could reach a model outside `match.models`: an Ollama runs any model of its store.
    pub fn is_surely_for(&self, config: &config::Upstream, method: &Method) -> bool {
        config.api != Api::Ollama
            || config.matches.models.is_empty()
            || method != Method::POST
            || self.names_a_model_of(config)
    }

    /// Returns true if the request concerns every upstream of the model group.
    pub fn is_for_all_models(&self) -> bool {
        match &self.intent {
            Intent::ListModels(_) | Intent::CudaStatus(..) | Intent::AnyOllama => true,
            Intent::Change(..) => self.model.is_none(),
            _ => false,
        }
    }
}

pub(super) struct Inspector<'a> {
    pub head: &'a request::Parts,
    pub is_grpc: bool,
    pub caller: &'a Caller,
    /// Whether stored responses have owners, so that gpulb must know which one a request names.
    pub has_owners: bool,
    pub buffer: &'a mut BodyBuffer,
}

impl Inspector<'_> {
    /// A malformed body gives `Intent::Plain`, so that a worker reports the error to the client.
    pub async fn read(&mut self, api: Api, needs_model: bool) -> Result<Inspection, Failure> {
        match api {
            Api::None => Ok(Inspection::default()),
            Api::Kserve => self.kserve(needs_model).await,
            Api::Ollama => self.ollama(needs_model).await,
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

    async fn whole(&mut self, most: usize) -> Result<Box<Call>, Failure> {
        let text = self.buffer.text(None, most).await?;
        let call = Call::new(self.head, self.is_grpc, &text.whole(most)?);
        self.buffer.charge(call.size()).await.map(|()| call.into())
    }
}
