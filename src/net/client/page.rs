//! Fetches a small page from a worker, on a connection of its own, so that traffic cannot delay the page.

use bytes::Bytes;
use bytesize::ByteSize;
use http::Request;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::uri::PathAndQuery;
use http_body_util::{BodyExt, LengthLimitError, Limited};

use super::{Endpoint, Kind, Outgoing, RequestBody, SendError};
use crate::config::{Address, Protocol, WorkerHeaders};

const LONGEST_ANSWER_TO_A_POST: usize = 1 << 20;

#[derive(Clone)]
pub struct Page {
    pub address: Address,
    pub protocol: Protocol,
    pub path: PathAndQuery,
    pub headers: WorkerHeaders,
}

impl Page {
    /// Has no time limit. Fails unless the status is 2xx.
    pub async fn fetch(&self, most_bytes: usize) -> Result<Bytes, String> {
        self.exchange(Request::new(RequestBody::default()), most_bytes).await
    }

    /// Like [`Self::fetch`]. The body is an empty JSON object, since SGLang refuses a request that has none.
    pub async fn post(&self) -> Result<(), String> {
        let request = Request::post("/").header(CONTENT_TYPE, "application/json").header(CONTENT_LENGTH, 2);
        let request =
            request.body(RequestBody::default().preceded_by("{}".into())).map_err(|error| error.to_string())?;
        self.exchange(request, LONGEST_ANSWER_TO_A_POST).await.map(drop)
    }

    async fn exchange(&self, request: Request<RequestBody>, most_bytes: usize) -> Result<Bytes, String> {
        let (mut head, mut body) = request.into_parts();
        head.uri = self.path.clone().into();
        self.headers.apply(&mut head.headers);
        let endpoint = Endpoint::new(self.address.clone(), self.address.clone(), 1);
        let sent =
            endpoint.send(0, Kind::Http, self.protocol, Outgoing { head: &mut head, body: &mut body, host: None });
        let response = sent.await.map_err(|error| match error {
            SendError::Unsent(reason) => reason.to_string(),
            SendError::Failed(cause) => cause,
            SendError::Upload(failure) => failure.message,
        })?;
        if !response.status().is_success() {
            return Err(format!("it answered {}", response.status()));
        }
        match Limited::new(response.into_body(), most_bytes).collect().await {
            Ok(body) => Ok(body.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(format!("it is over {}", ByteSize(most_bytes as u64))),
            Err(error) => Err(error.to_string()),
        }
    }
}
