//! `traceparent`, and spans over OTLP.

use http::Response;
use http_body_util::BodyExt;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use rustix::process::Signal;

use crate::support::host::Host;
use crate::support::instance::Gpulb;
use crate::support::server::{Puppet, listen, mirror};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

async fn start(variables: &[(&str, &str)]) -> Gpulb {
    let host = variables.iter().fold(Host::with_gpus(1), |host, (name, value)| host.env(name, value));
    Gpulb::start(host, &format!("upstreams: {{m: {{servers: [{{gpu: 0, url: 'http://{}'}}]}}}}", mirror().await)).await
}

async fn passed_on(gpulb: &Gpulb, parent: &str) -> String {
    let seen = gpulb.get("/a?hush", &[("traceparent", parent), ("tracestate", "a=b")]).await.json();
    assert_eq!(seen["headers"]["tracestate"], "a=b");
    seen["headers"]["traceparent"].as_str().unwrap().to_owned()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn unless_tracing_is_on_traceparent_passes_untouched() {
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1");
    let off =
        [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke")];
    assert_eq!(passed_on(&start(&[]).await, PARENT).await, PARENT);
    for variable in off {
        assert_eq!(passed_on(&start(&[endpoint, variable]).await, PARENT).await, PARENT);
    }
}

#[tokio::test]
async fn a_span_stands_between_the_clients_and_the_workers_and_leaves_before_the_exit() {
    let grpc = ("grpc", "/opentelemetry.proto.collector.trace.v1.TraceService/Export", 5);
    for (protocol, path, prefix) in [("http/protobuf", "/v1/traces", 0), grpc] {
        let mut collector = Puppet::start().await;
        let gpulb = start(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", collector.address)),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a"),
            ("OTEL_BSP_SCHEDULE_DELAY", "600000"),
        ])
        .await;
        assert!(passed_on(&gpulb, &PARENT.replace("-01", "-00")).await.ends_with("-00"));
        let at_worker = passed_on(&gpulb, PARENT).await;
        gpulb.signal(Signal::TERM);

        let call = collector.next().await;
        assert_eq!((call.request.uri().path(), call.request.headers()["x-team"].as_bytes()), (path, &b"a"[..]));
        let body = call.request.into_body().collect().await.unwrap().to_bytes();
        let _ = call.answer.send(Response::default());
        let export = ExportTraceServiceRequest::decode(&body[prefix..]).unwrap();
        let [span] = &export.resource_spans[0].scope_spans[0].spans[..] else { panic!("{export:?}") };
        assert_eq!((span.name.as_str(), hex(&span.parent_span_id).as_str()), ("GET m", "b7ad6b7169203331"));
        assert_eq!((hex(&span.trace_id).as_str(), at_worker), (TRACE, format!("00-{TRACE}-{}-01", hex(&span.span_id))));
        let told = format!("{export:?}");
        for (key, value) in [("gpulb.gpu", "0"), ("url.path", "/a"), ("service.name", "gpulb")] {
            assert!(
                told.contains(&format!("key: {key:?}, value: Some(AnyValue {{ value: Some(StringValue({value:?}))"))
            );
        }
    }
}

#[tokio::test]
async fn a_collector_that_is_down_costs_no_request() {
    let (silent, address) = listen().await;
    let endpoint = format!("http://{address}");
    let variables = [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", endpoint.as_str()),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "100"),
        ("OTEL_BSP_SCHEDULE_DELAY", "10"),
    ];
    let mut gpulb = start(&variables).await;
    assert!(gpulb.get("/", &[]).await.json()["headers"]["traceparent"].is_string());
    gpulb.until_logged("spans are dropped").await;
    assert_eq!(gpulb.get("/", &[]).await.status, 200);
    gpulb.signal(Signal::TERM);
    assert_eq!(gpulb.exit_code().await, Some(0));
    drop(silent);
}
