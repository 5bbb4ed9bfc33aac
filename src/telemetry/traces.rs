//! Sends one span per request over OTLP, if the standard `OTEL_*` variables ask for that.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::bail;
use http::{HeaderMap, Uri};
use hyper_rustls::HttpsConnectorBuilder;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{self, SdkTracer, SdkTracerProvider, SpanData};
use rustls::crypto::aws_lc_rs::default_provider;
use tokio::runtime::Handle;
use tracing::{info, warn};

pub use opentelemetry_sdk::trace::Span;

use crate::host::runtime;

const USUAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A collector that is down must not delay gpulb's exit for long.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static TRACING: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

pub fn are_on() -> bool {
    TRACING.get().is_some()
}

/// Starts a span in the trace that `traceparent` names.
/// Rewrites that header, so that the worker's spans become children of the new span.
pub fn begin(name: String, headers: &mut HeaderMap) -> Option<Span> {
    let ((_, tracer), propagator) = (TRACING.get()?, TraceContextPropagator::new());
    let parent = propagator.extract_with_context(&Context::new(), &HeaderExtractor(headers));
    let span = tracer.span_builder(name).with_kind(SpanKind::Server).start_with_context(tracer, &parent);
    // Keep the client's `tracestate` unchanged, but remove it if the client sent no valid trace.
    let mut rewritten = HeaderMap::new();
    let own = Context::new().with_remote_span_context(span.span_context().clone());
    propagator.inject_context(&own, &mut HeaderInjector(&mut rewritten));
    rewritten.remove("tracestate");
    if !parent.span().span_context().is_valid() {
        headers.remove("tracestate");
    }
    headers.extend(rewritten);
    Some(span)
}

/// The `OTEL_*` variables may be meant for the workers, so a value that gpulb cannot use is only a warning.
pub(super) fn start() {
    let exporters = variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase());
    let is_asked_for = match exporters {
        Some(names) => names.split(',').any(|name| name.trim() == "otlp"),
        None => otlp_setting("ENDPOINT").is_some(),
    };
    if !is_asked_for || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return;
    }
    match Exporter::new() {
        Ok(exporter) => {
            let provider = SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build();
            TRACING.get_or_init(|| (provider.clone(), provider.tracer("gpulb")));
            info!("sending a span per request to {}", destination());
        }
        Err(cause) => warn!("no spans will be sent: {cause:#}; see the OTEL_EXPORTER_OTLP_* variables"),
    }
}

pub(super) fn flush() {
    let _ = TRACING.get().map(|(provider, _)| provider.shutdown_with_timeout(FLUSH_TIMEOUT));
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Names only the collector's host, because the URL may contain a password.
fn destination() -> String {
    let url = otlp_setting("ENDPOINT").and_then(|url| url.parse::<Uri>().ok());
    let host = url.as_ref().and_then(|url| url.authority()?.as_str().rsplit('@').next());
    let protocol = otlp_setting("PROTOCOL").unwrap_or_else(|| "http/protobuf".to_owned());
    format!("the OTLP collector at {} ({protocol})", host.unwrap_or("localhost"))
}

fn resource() -> Resource {
    let resource = Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name"));
    if is_named { resource } else { resource.with_service_name("gpulb") }.build()
}

/// Wraps the OTLP exporter. The SDK exports from a plain thread, but its HTTP and gRPC clients need a Tokio runtime.
#[derive(Debug)]
struct Exporter {
    otlp: SpanExporter,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl Exporter {
    fn new() -> anyhow::Result<Self> {
        let runtime = runtime::on_its_own_thread("traces".to_owned())?;
        let _inside = runtime.enter();
        let is_encrypted = otlp_setting("ENDPOINT").is_some_and(|url| !url.to_lowercase().starts_with("http://"))
            && otlp_setting("INSECURE").is_none_or(|value| !value.eq_ignore_ascii_case("true"));
        let over_http = |protocol| -> anyhow::Result<_> {
            let timeout = otlp_setting("TIMEOUT").and_then(|millis| millis.parse().ok());
            let timeout = timeout.map_or(USUAL_TIMEOUT, Duration::from_millis);
            let builder = SpanExporter::builder().with_http().with_protocol(protocol);
            // A host that sends without TLS may have no root certificates, so do not load them.
            if !is_encrypted {
                return Ok(builder.build()?);
            }
            let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(default_provider())?;
            let tls = tls.https_or_http().enable_http1();
            Ok(builder.with_http_client(HyperClient::new(tls.build(), timeout, None)).build()?)
        };
        let otlp = match otlp_setting("PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
            None | Some("http/protobuf") => over_http(Protocol::HttpBinary)?,
            Some("http/json") => over_http(Protocol::HttpJson)?,
            Some("grpc") if is_encrypted => SpanExporter::builder()
                .with_tonic()
                .with_tls_config(ClientTlsConfig::new().with_native_roots())
                .build()?,
            Some("grpc") => SpanExporter::builder().with_tonic().build()?,
            Some(other) => bail!("the protocol {other:?} is none of http/protobuf, http/json and grpc"),
        };
        Ok(Self { otlp, runtime: runtime.clone(), is_failing: AtomicBool::new(false) })
    }
}

impl trace::SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.otlp.export(batch));
        match (&result, self.is_failing.swap(result.is_err(), Ordering::Relaxed)) {
            (Err(cause), false) => warn!(
                "spans are dropped until {} takes them: {cause}; check its port, its protocol and, for https, SSL_CERT_FILE",
                destination()
            ),
            (Ok(()), true) => info!("the collector takes spans again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
