//! Inspects requests in OpenAI's API and in Ollama's.

use http::Method;
use http::header::CONTENT_TYPE;

use super::{Inspection, Inspector, Intent, Listing, Prompt};
use crate::fleet::sticky_key::key_of;
use crate::protocol::failure::{Code, Failure};
use crate::protocol::ollama::{self, Route};
use crate::protocol::openai::{self, Findings};
use crate::protocol::routes::normalized;
use crate::proxy::body_buffer::too_much_to_inspect;
use crate::schedule::Prefix;

/// The start of a prompt is enough to find the worker that has it in cache.
const PROMPT_BYTES: usize = 1 << 20;
const MEDIA: [&str; 4] = ["audio/", "image/", "video/", "application/octet-stream"];

/// How far to read a body that is longer than the start of its prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Further {
    No,
    /// What is missing would only improve the placement, so a body over `limits.inspect` is no error.
    IfPossible,
    Yes,
}

impl Inspector<'_> {
    pub(super) async fn openai(&mut self, needs_model: bool) -> Result<Inspection, Failure> {
        // Rights depend on the stored response that a request names, so read the path as the most lenient server would.
        let (raw_path, has_owners) = (self.head.uri.path(), self.has_owners);
        let path = &*normalized(raw_path);
        if needs_model && self.asks_for_the_model_list(raw_path) {
            return Ok(Inspection { model: None, intent: Intent::ListModels(Listing::Openai) });
        }
        if let Some(id) = openai::response_in_path(path) {
            return Ok(Inspection { model: None, intent: Intent::Stored(key_of(&[id.as_ref()])) });
        }
        let may_continue = openai::may_continue_a_response(path);
        let mut query = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        let in_target = openai::model_in_path(raw_path)
            .or_else(|| query.find(|(name, _)| name == "model").map(|(_, model)| model.into_owned()));
        // llama-server reads JSON whatever the content type says.
        let is_form = self.has_type("multipart/") && !may_continue;
        let is_media = MEDIA.iter().any(|kind| self.has_type(kind));
        if !may_continue && (self.is_grpc || is_media || (is_form && !needs_model)) {
            return Ok(Inspection::about(in_target));
        }
        let read = |text: &[u8]| {
            let found = if is_form { openai::read_form(text) } else { openai::read_json(path, text) };
            Findings { model: found.model.or(in_target.clone()), ..found }
        };
        let further = |found: &Findings| match (&found.model, &found.previous_response) {
            (None, _) if needs_model => Further::Yes,
            _ if may_continue && has_owners => Further::Yes,
            (_, None) if may_continue => Further::IfPossible,
            _ => Further::No,
        };
        let (found, prefix) = self.read_prompt(read, further, str::to_owned).await?;
        // A server may read what gpulb cannot, such as UTF-16.
        if may_continue && has_owners && found.is_unreadable {
            return Err(Code::BadRequest.because("the body must be a JSON object in UTF-8, either plain or in gzip"));
        }
        let previous_response = found.previous_response.map(|id| key_of(&[id.as_ref()]));
        let prompt = Prompt { prefix, model: None, previous_response, may_be_stored: found.may_be_stored };
        Ok(Inspection { model: found.model, intent: Intent::Prompt(prompt) })
    }

    pub(super) async fn ollama(&mut self, needs_model: bool) -> Result<Inspection, Failure> {
        let (path, is_strict) = (&*normalized(self.head.uri.path()), needs_model && self.caller.is_restricted());
        let route = if self.is_grpc { Route::Other } else { ollama::route(&self.head.method, path) };
        let intent = match route {
            Route::Server => Intent::AnyOllama,
            Route::List => Intent::ListModels(Listing::Ollama),
            Route::Other if needs_model && self.asks_for_the_model_list(path) => Intent::ListModels(Listing::Openai),
            Route::Other => return Ok(Inspection::about(openai::model_in_path(path))),
            Route::Blob | Route::Store => Intent::Store { is_a_change: true },
            Route::Show => Intent::Store { is_a_change: false },
            Route::Inference => Intent::Plain,
        };
        if route != Route::Inference && !(needs_model && matches!(route, Route::Store | Route::Show)) {
            return Ok(Inspection { model: None, intent });
        }
        // Ollama may find another model in a form than gpulb does, so for a restricted caller a form names none.
        if is_strict && self.has_type("multipart/") {
            return Ok(Inspection::default());
        }
        // On other routes, Ollama reads JSON whatever the content type says.
        let (is_form, mut unloads) = (path.starts_with("/v1/audio/") && self.has_type("multipart/"), false);
        let read = |text: &[u8]| {
            let found;
            (found, unloads) = if is_form { (openai::read_form(text), false) } else { ollama::read_json(path, text) };
            found
        };
        // A later `model` replaces an earlier one, so read to the end before a restricted caller is let in.
        let further = |found: &Findings| match found.model {
            _ if is_strict => Further::Yes,
            Some(_) => Further::No,
            None if needs_model => Further::Yes,
            None => Further::IfPossible,
        };
        let (Findings { model, .. }, prefix) = self.read_prompt(read, further, ollama::full_name).await?;
        let intent = match model.as_deref().map(ollama::model_key) {
            _ if route != Route::Inference => intent,
            Some(key) if unloads => Intent::Unload(key, self.whole(PROMPT_BYTES).await?),
            model => Intent::Prompt(Prompt { prefix, model, ..Prompt::default() }),
        };
        Ok(Inspection { model, intent })
    }

    fn asks_for_the_model_list(&self, path: &str) -> bool {
        self.head.method == Method::GET && path.trim_end_matches('/') == openai::MODELS_PATH
    }

    fn has_type(&self, start: &str) -> bool {
        let content_type = self.head.headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..start.len()));
        content_type.is_some_and(|text| text.eq_ignore_ascii_case(start.as_bytes()))
    }

    /// `full_name` gives the one spelling of a model's name, under which its prompts are indexed.
    async fn read_prompt(
        &mut self,
        mut read: impl FnMut(&[u8]) -> Findings,
        further: impl Fn(&Findings) -> Further,
        full_name: fn(&str) -> String,
    ) -> Result<(Findings, Option<Prefix>), Failure> {
        let (encoding, limit) = (self.encoding(), self.buffer.limit);
        let mut most = PROMPT_BYTES.min(limit);
        loop {
            let text = self.buffer.text(encoding, most).await?;
            let found = read(&text.bytes);
            match if text.is_whole || !found.is_incomplete { Further::No } else { further(&found) } {
                Further::Yes if most == limit => return Err(too_much_to_inspect(limit)),
                Further::Yes | Further::IfPossible if most < limit => most = limit,
                _ => {
                    let parts = found.prompt.iter().scan(PROMPT_BYTES, |left, part| {
                        let length = part.len().min(*left);
                        *left -= length;
                        Some(&text.bytes[part.start..part.start + length])
                    });
                    let prefix = Prefix::of(&full_name(found.model.as_deref().unwrap_or_default()), parts);
                    return Ok((found, prefix));
                }
            }
        }
    }
}
