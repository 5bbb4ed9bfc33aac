//! Merges the workers' lists of models, and unloads a model from every Ollama.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::{HeaderValue, Response, StatusCode, request};
use serde_json::{Value, json};

use super::{Broadcast, respond};
use crate::fleet::Upstream;
use crate::fleet::dispatch::Backend;
use crate::fleet::replicas::{Answer, Call, NoAnswer, QUICK_CALL};
use crate::protocol::failure::{Code, Failure};
use crate::protocol::{is_same_model, ollama, openai};
use crate::proxy::body::ProxyBody;
use crate::proxy::{cors, reply};
use crate::schedule::Demand;

/// A worker that takes longer is left out of the list. In OpenAI's list, its upstream's `match.models` stand in.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

struct Reply<'a> {
    upstream: &'a Upstream,
    worker: Arc<Backend>,
    answer: Result<Answer, NoAnswer>,
}

/// Workers may require their own API keys. If a worker rejects the client, the client must not get the list.
fn is_a_rejection(answer: &Answer) -> bool {
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&answer.head.status)
}

/// A list or an unload must not start a pooled model.
fn has_no_copy(upstream: &Upstream) -> bool {
    upstream.config.pool().is_some() && upstream.dispatcher.any_worker().is_none()
}

fn merged<'a>(list: &Value, mut sources: impl Iterator<Item = &'a Answer>) -> Response<ProxyBody> {
    let json = HeaderValue::from_static("application/json");
    let mut response = reply::typed(StatusCode::OK, json, ProxyBody::text(list.to_string()));
    let source = sources.find(|answer| answer.head.status.is_success());
    response.headers_mut().extend(source.map(|answer| cors::headers_in(&answer.head.headers)).unwrap_or_default());
    response
}

impl<'a> Broadcast<'a> {
    pub(super) async fn list_models(self, head: &request::Parts) -> Result<Response<ProxyBody>, Failure> {
        let call = Call::new(head, false, &[]);
        let ask = async |upstream: &Upstream| {
            call.send(&*upstream.dispatcher.any_worker()?, self.client.peer.thread, LISTING_TIMEOUT).await.ok()
        };
        let mut answers = join_all(self.model_group.iter().map(|upstream| ask(upstream))).await;
        if let Some(rejection) = answers.iter_mut().find_map(|answer| answer.take_if(|it| is_a_rejection(it))) {
            return respond(rejection);
        }
        let lists = self.model_group.iter().zip(&answers).map(|(Upstream { config, .. }, answer)| {
            let list = answer.as_ref().and_then(|answer| serde_json::from_slice(&answer.body).ok());
            (config.api, config.matches.models.as_slice(), list)
        });
        Ok(merged(&openai::merge_models(lists), answers.iter().flatten()))
    }

    /// Answers `/api/ps` or `/api/tags`, with only the models that a request can reach.
    pub(super) async fn list_ollama_models(
        mut self,
        head: &request::Parts,
        named: Demand,
    ) -> Result<Response<ProxyBody>, Failure> {
        let (stopped, others): (Vec<&Upstream>, _) = self.model_group.iter().partition(|it| has_no_copy(it));
        let unloaded = stopped.iter().filter(|_| head.uri.path() != ollama::LOADED_PATH);
        let unloaded = unloaded.flat_map(|upstream| &upstream.config.matches.models);
        let unloaded: Vec<_> = unloaded.map(|name| (name.clone(), json!({ "name": name, "model": name }))).collect();
        self.model_group = others;
        if self.model_group.is_empty() {
            return Ok(merged(&ollama::merge(unloaded), [].into_iter()));
        }
        let replies = self.ask_every_worker(&Call::new(head, false, &[]), named, LISTING_TIMEOUT).await?;
        let answers: Vec<_> = replies.into_iter().filter_map(|it| Some((it.upstream, it.answer.ok()?))).collect();
        let list_in = |(upstream, answer): &(&Upstream, Answer)| {
            let (config, mut entries) = (&upstream.config, ollama::entries(&answer.body)?);
            let is_routed = |name: &str| config.matches.models.iter().any(|it| is_same_model(config.api, it, name));
            entries.retain(|(name, _)| config.matches.models.is_empty() || is_routed(name));
            Some(entries)
        };
        let lists: Vec<_> = answers.iter().filter_map(list_in).collect();
        if !lists.is_empty() && !answers.iter().any(|(_, answer)| is_a_rejection(answer)) {
            return Ok(merged(
                &ollama::merge(lists.into_iter().flatten().chain(unloaded)),
                answers.iter().map(|(_, answer)| answer),
            ));
        }
        let error = answers.into_iter().map(|(_, answer)| answer).max_by_key(is_a_rejection);
        respond(error.ok_or_else(|| Code::WorkerFailed.because("no worker listed its models in time; try again"))?)
    }

    /// Nothing is kept for a replay, because a worker that restarts has no model loaded.
    pub(super) async fn unload(self, model: u64, call: Call, named: Demand) -> Result<Response<ProxyBody>, Failure> {
        if has_no_copy(self.upstream) {
            return Ok(merged(&json!({"response": "", "done": true, "done_reason": "unload"}), [].into_iter()));
        }
        let (mut answers, mut failures) = (Vec::new(), Vec::new());
        for Reply { upstream, worker, answer } in self.ask_every_worker(&call, named, QUICK_CALL).await? {
            match answer {
                Ok(answer) if answer.head.status.is_server_error() => {
                    failures.push(format!("{}: {}", worker.location, answer.refusal().unwrap_or_default()))
                }
                Ok(answer) => {
                    if answer.head.status.is_success() {
                        upstream.dispatcher.note_unload(worker.number, model);
                    }
                    answers.push(answer);
                }
                Err(lost) => failures.push(format!("{}: {}", worker.location, lost.cause)),
            }
        }
        match answers.into_iter().max_by_key(|answer| answer.head.status.is_success()) {
            Some(answer) if failures.is_empty() => respond(answer),
            _ => Err(Code::WorkerFailed
                .because(format!("the model may still be loaded on {}; try again", failures.join("; ")))),
        }
    }

    /// Waits for a worker only if none is serving.
    async fn ask_every_worker(
        &self,
        call: &Call,
        named: Demand,
        time_limit: Duration,
    ) -> Result<Vec<Reply<'a>>, Failure> {
        let workers = || {
            let all = self
                .model_group
                .iter()
                .flat_map(|it| it.dispatcher.all_workers().into_iter().map(|worker| (*it, worker)));
            all.filter(|(_, worker)| named.allows(worker.number, &worker.slots)).collect::<Vec<_>>()
        };
        if workers().is_empty() {
            self.wait_for_a_worker(None).await?;
        }
        let ask = async |(upstream, worker): (&'a Upstream, Arc<Backend>)| {
            let answer = call.send(&worker, self.client.peer.thread, time_limit).await;
            Reply { upstream, worker, answer }
        };
        let replies = join_all(workers().into_iter().map(ask)).await;
        if replies.is_empty() {
            return Err(Code::GpuUnavailable.because("no worker that the request may use is up; try again later"));
        }
        Ok(replies)
    }
}
