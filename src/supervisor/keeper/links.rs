//! A keeper's connections: one to its gpulb, two during an upgrade, and none after gpulb has died.

use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use futures_util::FutureExt;
use futures_util::future::select_all;
use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;
use tokio::net::unix::pipe;

use super::messages::{Greeting, Order, Report};
use crate::host::processes::link::{Receiver, send};
use crate::host::processes::{frame, same_user};

const MOST_LINKS: usize = 64;

pub(super) struct Links {
    open: Vec<(UnixStream, Receiver)>,
    listener: UnixListener,
    output: OwnedFd,
    /// `Some` while no gpulb reads the output. A worker must not block on a full pipe.
    discarded: Option<pipe::Receiver>,
}

pub(super) enum Event {
    Order(Order),
    /// A gpulb has connected, and waits for [`Links::greet`].
    Caller(UnixStream),
    Closed,
}

impl Links {
    pub fn new(first: UnixStream, listener: OwnedFd, output: OwnedFd) -> io::Result<Self> {
        let (orders, listener) = (Receiver::new(&first)?, UnixListener::from_std(listener.into())?);
        Ok(Self { open: vec![(first, orders)], listener, output, discarded: None })
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        let orders = self.open.iter_mut().map(|(_, orders)| orders.next_known().boxed());
        let order = async {
            if orders.len() == 0 {
                discard(self.discarded.as_mut()).await;
            }
            let (order, position, _) = select_all(orders).await;
            (order, position)
        };
        // Links come first, so that a caller is told of a gpulb that has just died.
        let (order, position) = tokio::select! {
            biased;
            order = order => order,
            caller = same_user::accept(&self.listener) => return Event::Caller(caller),
        };
        order.map(Event::Order).unwrap_or_else(|| {
            self.open.remove(position);
            if self.is_empty() {
                self.discarded = self.output.try_clone().and_then(pipe::Receiver::from_owned_fd).ok();
            }
            Event::Closed
        })
    }

    pub fn greet(&mut self, caller: UnixStream, greeting: &Greeting) {
        if self.open.len() < MOST_LINKS
            && let Ok(orders) = frame::send(&caller, greeting, &[self.output.as_fd()]).and(Receiver::new(&caller))
        {
            self.open.push((caller, orders));
            self.discarded = None;
        }
    }

    /// Ignores errors: the keeper must still clean up if gpulb is gone.
    pub fn tell(&self, report: &Report) {
        self.open.iter().for_each(|(link, _)| _ = send(link, report));
    }
}

/// Never resolves.
async fn discard(output: Option<&mut pipe::Receiver>) {
    if let Some(output) = output {
        let mut chunk = vec![0; 64 << 10];
        while output.read(&mut chunk).await.is_ok_and(|read| read > 0) {
            // Otherwise a worker that prints without end would keep the next gpulb waiting.
            tokio::task::yield_now().await;
        }
    }
    pending().await
}
