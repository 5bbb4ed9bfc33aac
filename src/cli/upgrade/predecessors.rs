//! Serves the earlier processes while they finish their requests: keeps their slots, and takes what they relay.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;

use super::messages::{Successor, ToPredecessor, ToSuccessor};
use crate::fleet::Fleet;
use crate::fleet::handover::RelayPort;
use crate::fleet::holdings::{Held, LiveRun};
use crate::host::processes::link::Receiver;
use crate::host::processes::same_user;
use crate::host::random_number;
use crate::net::server::{self, Drain, Threads};
use crate::proxy::Proxy;

#[derive(Clone)]
pub struct Predecessors {
    pub(super) fleet: Arc<Fleet>,
    proxy: Arc<Proxy>,
    threads: Arc<Threads>,
    drain: Drain,
    /// `Some` once this process has handed over in its turn. Each predecessor's task has one receiver.
    moved: watch::Sender<Option<Successor>>,
}

/// The sockets at which the earlier processes reach this one. They close when the last of those has ended.
pub(super) struct PredecessorSockets {
    links: UnixListener,
    relay: TcpListener,
    secret: Arc<str>,
}

impl PredecessorSockets {
    pub fn open() -> io::Result<(Self, Successor)> {
        let socket = format!("gpulb-successor-{:016x}", random_number());
        let (links, relay) = (same_user::listen(&socket)?, server::bind((Ipv4Addr::LOCALHOST, 0).into(), &[])?);
        let secret = format!("{:016x}{:016x}", random_number(), random_number());
        let port = RelayPort { address: relay.local_addr()?, secret: secret.clone() };
        Ok((Self { links, relay, secret: secret.into() }, Successor { socket, relay: port }))
    }
}

impl Predecessors {
    pub fn new(fleet: Arc<Fleet>, proxy: Arc<Proxy>, threads: Arc<Threads>, drain: Drain) -> Self {
        Self { fleet, proxy, threads, drain, moved: watch::Sender::new(None) }
    }

    pub(super) fn count(&self) -> usize {
        self.moved.receiver_count()
    }

    pub(super) fn send_on_to(&self, successor: Successor) {
        self.moved.send_replace(Some(successor));
    }

    /// `link` is to the process that has just handed over. The ones before it connect by themselves.
    pub(super) fn follow(
        &self,
        link: UnixStream,
        held: Held,
        PredecessorSockets { links, relay, secret }: PredecessorSockets,
    ) -> io::Result<()> {
        let (links, relay_drain) = (tokio::net::UnixListener::from_std(links)?, Drain::default());
        let (fleet, proxy, this, runs) = (self.fleet.clone(), self.proxy.clone(), self.clone(), self.fleet.runs());
        let settings = move || fleet.routing.load().settings.listener_settings.clone().without_tls();
        self.threads
            .accept(relay, relay_drain.clone(), settings, move |peer| proxy.service(peer, Some(secret.clone())))?;
        self.drain.spawn(async move {
            let mut open = FuturesUnordered::from_iter([this.serve(link, held, &runs)]);
            while !open.is_empty() {
                tokio::select! {
                    link = same_user::accept(&links) => open.push(this.serve(link, Held::default(), &runs)),
                    _ = open.next() => {}
                }
            }
            relay_drain.run_gently().await;
        });
        Ok(())
    }

    /// Resolves when the predecessor has ended, or has gone to the next process.
    async fn serve(&self, link: UnixStream, mut held: Held, runs: &BTreeMap<u64, LiveRun>) -> Option<()> {
        let (mut link, mut moved) = (Receiver::new(&link).ok()?, self.moved.subscribe());
        let ToSuccessor::Holdings(holdings) = link.next().await? else { return None };
        held.follow(&self.fleet, runs, &holdings);
        link.reply(&ToPredecessor::Counted).await.ok()?;
        let (mut has_moved, mut has_ended_heartbeats, mut has_given_up) = (false, false, false);
        let mut cuts: FuturesUnordered<_> =
            runs.iter().map(|(id, run)| run.generation.endpoint.until_cut().map(|()| *id)).collect();
        loop {
            let next_successor = async { moved.wait_for(Option::is_some).await.ok()?.clone() };
            let order = tokio::select! {
                report = link.next_known() => {
                    self.apply(report?, &mut held, runs);
                    continue;
                }
                Some(run) = cuts.next() => ToPredecessor::Cut(run),
                Some(successor) = next_successor, if !has_moved => {
                    has_moved = true;
                    ToPredecessor::Moved(successor)
                }
                () = self.drain.is_idle.cancelled(), if !has_ended_heartbeats => {
                    has_ended_heartbeats = true;
                    ToPredecessor::EndHeartbeats
                }
                () = self.drain.out_of_time.cancelled(), if !has_given_up => {
                    has_given_up = true;
                    ToPredecessor::GiveUp
                }
            };
            // Its last reports may still be unread.
            let _ = link.reply(&order).await;
        }
    }

    fn apply(&self, report: ToSuccessor, held: &mut Held, runs: &BTreeMap<u64, LiveRun>) {
        match report {
            ToSuccessor::Holdings(holdings) => held.follow(&self.fleet, runs, &holdings),
            ToSuccessor::Bound(bound) => {
                let run = runs.get(&bound.run).filter(|run| !run.generation.ended.is_cancelled());
                run.inspect(|run| run.dispatcher.note_bound(run.number, bound));
            }
            ToSuccessor::Usage(rows) => self.fleet.usage.add(&rows),
        }
    }
}
