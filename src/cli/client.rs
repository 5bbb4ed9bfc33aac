//! Talks to a running instance's admin port.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;

use super::Error;
use crate::admin::Line;
use crate::config::{Address, listen_address};
use crate::fleet::operation::Fault;
use crate::net::client::{Offer, connect};
use crate::net::server::reachable;

const TOKEN_VARIABLE: &str = "GPULB_ADMIN_TOKEN";

/// Under the 30 s that Docker gives a health check.
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 256 << 20;

pub(super) fn not_gpulb(status: StatusCode) -> Error {
    anyhow!("what answered ({status}) is not gpulb's admin port; name that with --admin or $GPULB_ADMIN").into()
}

pub(super) fn refusal(error: String, code: Fault) -> Error {
    if code == Fault::BadRequest { Error::Usage(error) } else { anyhow!(error).into() }
}

pub(super) fn target(path: &str, query: &[(&str, &str)]) -> String {
    format!("{path}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

#[derive(clap::Args)]
pub(super) struct Admin {
    /// The instance's admin port. Its token, if it has one, is taken from $GPULB_ADMIN_TOKEN
    #[arg(long, value_name = "ADDRESS", env = "GPULB_ADMIN", default_value = "127.0.0.1:8099")]
    admin: String,
    #[arg(skip)]
    omits_token: bool,
}

impl Admin {
    /// Never sends the token. Use this for a port that may belong to another program.
    pub fn without_token(address: SocketAddr) -> Self {
        Self { admin: address.to_string(), omits_token: true }
    }

    pub async fn get(&self, target: &str) -> Result<(StatusCode, Bytes), Error> {
        let exchange = async {
            let (head, body) = self.send(Request::get(target)).await?.into_parts();
            let body = Limited::new(body, LONGEST_ANSWER)
                .collect()
                .await
                .map_err(|error| anyhow!("the answer broke off: {error}"))?;
            Ok((head.status, body.to_bytes()))
        };
        let late = |_| anyhow!("{} has not answered within {}s", self.admin, TIMEOUT.as_secs());
        tokio::time::timeout(TIMEOUT, exchange).await.map_err(late)?
    }

    /// Gets `target`, and returns both the parsed answer and its raw JSON.
    pub async fn read<T: DeserializeOwned>(&self, target: &str) -> Result<(T, Bytes), Error> {
        let (status, body) = self.get(target).await?;
        match (serde_json::from_slice(&body), serde_json::from_slice(&body)) {
            (Ok(answer), _) if status.is_success() => Ok((answer, body)),
            (_, Ok(Line::Failed { error, code })) => Err(refusal(error, code)),
            _ => Err(not_gpulb(status)),
        }
    }

    pub async fn send(&self, request: http::request::Builder) -> Result<Response<Incoming>, Error> {
        let address = self.address()?;
        let mut request: Request<Empty<Bytes>> = request.header(HOST, address.as_str()).body(Empty::new())?;
        if let Some(token) =
            std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.trim().is_empty() && !self.omits_token)
        {
            let unfit =
                |_| Error::Usage(format!("{TOKEN_VARIABLE} has a control character, which no header can carry"));
            request
                .headers_mut()
                .insert(AUTHORIZATION, HeaderValue::try_from(format!("Bearer {}", token.trim())).map_err(unfit)?);
        }
        let advice = "is gpulb running, and is that its admin port? Name another with --admin or $GPULB_ADMIN";
        let stream = connect(&Address::Tcp(address.clone()), Offer::Http1)
            .await
            .map_err(|reason| anyhow!("{reason}; {advice}"))?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await.map_err(|error| anyhow!("{address}: {error}; {advice}"))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            return Err(
                anyhow!("the token is missing or wrong; set {TOKEN_VARIABLE} to the admin.token of {address}").into()
            );
        }
        Ok(response)
    }

    /// Parses `--admin`: any form that `admin.listen` accepts, a URL, or a host name with a port.
    fn address(&self) -> Result<Authority, Error> {
        let text = self.admin.trim().trim_start_matches("http://").trim_end_matches('/');
        let text = listen_address(text).map_or_else(|_| text.to_owned(), |address| reachable(address).to_string());
        let address = text.parse::<Authority>().ok().filter(|address| address.port().is_some() && !text.contains('@'));
        address
            .ok_or_else(|| Error::Usage("--admin or $GPULB_ADMIN is not an address; write 127.0.0.1:8099".to_owned()))
    }
}
