//! Requests that keep coming while a test does something else.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::client::get;
use super::rpc;

const MOST_REQUESTS: usize = 10_000;

pub struct Traffic(CancellationToken, JoinSet<()>);

impl Traffic {
    /// Over HTTP/1.1 and gRPC, two clients each.
    pub fn to(address: SocketAddr) -> Self {
        let (stop, mut clients) = (CancellationToken::new(), JoinSet::new());
        for client in 0..4 {
            let stop = stop.clone();
            clients.spawn(async move {
                let channel = rpc::channel(address).await;
                for _ in (0..MOST_REQUESTS).take_while(|sent| *sent == 0 || !stop.is_cancelled()) {
                    if client % 2 == 0 {
                        let reply = get(address, "/", &[]).await;
                        assert_eq!(reply.status, 200, "{:?}", reply.body);
                    } else {
                        assert_eq!(rpc::call(&channel, "Unary", &[], &[b"x"]).await.unwrap().1, [b"x"]);
                    }
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        Self(stop, clients)
    }

    pub async fn lost_nothing(self) {
        self.0.cancel();
        self.1.join_all().await;
    }
}
