//! A gRPC client and server made of tonic, which shares no gRPC code with gpulb.

use std::convert::Infallible;
use std::net::SocketAddr;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio_stream::wrappers::TcpListenerStream;
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::server::listen;
use super::soon;

/// Encoded as `google.protobuf.BytesValue`.
pub type Message = Vec<u8>;
type Codec = ProstCodec<Message, Message>;

/// `Unary` and `Both` echo, `Join` concatenates, `Spell` sends each byte alone, and `Fail` fails.
pub async fn server(mut builder: Server) -> SocketAddr {
    let route = service_fn(async |request: http::Request<tonic::body::Body>| {
        let mut grpc = tonic::server::Grpc::new(Codec::default()).max_decoding_message_size(usize::MAX);
        let unary = service_fn(async |request: Request<Message>| Ok(Response::new(request.into_inner())));
        let both = service_fn(async |request: Request<Streaming<Message>>| Ok(Response::new(request.into_inner())));
        let join = service_fn(async |request: Request<Streaming<Message>>| {
            request.into_inner().try_concat().await.map(Response::new)
        });
        let spell = service_fn(async |request: Request<Message>| {
            Ok(Response::new(stream::iter(request.into_inner()).map(|byte| Ok(vec![byte]))))
        });
        let fail = service_fn(async |_: Request<Message>| {
            let mut details = MetadataMap::new();
            details.insert_bin("why-bin", MetadataValue::from_bytes(&[0, 255]));
            Err::<Response<Message>, _>(Status::with_metadata(Code::OutOfRange, "naïve 100%", details))
        });
        Ok::<_, Infallible>(match request.uri().path() {
            "/test.Test/Unary" => grpc.unary(unary, request).await,
            "/test.Test/Both" => grpc.streaming(both, request).await,
            "/test.Test/Join" => grpc.client_streaming(join, request).await,
            "/test.Test/Spell" => grpc.server_streaming(spell, request).await,
            "/test.Test/Fail" => grpc.unary(fail, request).await,
            _ => Status::unimplemented("").into_http(),
        })
    });
    let (listener, address) = listen().await;
    let connections = TcpListenerStream::new(listener).inspect_ok(|stream| stream.set_nodelay(true).unwrap());
    builder = builder.initial_connection_window_size(1 << 30);
    tokio::spawn(builder.serve_with_incoming(route, connections));
    address
}

pub async fn channel(address: SocketAddr) -> Channel {
    let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
    endpoint.initial_connection_window_size(1 << 30).initial_stream_window_size(1 << 16).connect().await.unwrap()
}

/// On the wire every call shape is a stream each way.
pub async fn open(
    channel: &Channel,
    method: &str,
    metadata: &[(&'static str, &str)],
    messages: impl Stream<Item = Message> + Send + 'static,
) -> Result<Response<Streaming<Message>>, Status> {
    let mut client = tonic::client::Grpc::new(channel.clone()).max_decoding_message_size(usize::MAX);
    client.ready().await.unwrap();
    let mut request = Request::new(messages);
    for (name, value) in metadata {
        request.metadata_mut().insert(*name, value.parse().unwrap());
    }
    soon(
        "a gRPC response",
        client.streaming(request, format!("/test.Test/{method}").parse().unwrap(), Codec::default()),
    )
    .await
}

pub async fn call(
    channel: &Channel,
    method: &str,
    metadata: &[(&'static str, &str)],
    messages: &[&[u8]],
) -> Result<(MetadataMap, Vec<Message>), Status> {
    let messages: Vec<_> = messages.iter().map(|message| message.to_vec()).collect();
    let (headers, replies, _) = open(channel, method, metadata, stream::iter(messages)).await?.into_parts();
    Ok((headers, soon("the call ends", replies.try_collect()).await?))
}
