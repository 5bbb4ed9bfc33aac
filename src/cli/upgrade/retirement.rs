//! What a process does after it has handed over: it finishes its requests, and reports them to the one that serves.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::messages::{ToPredecessor, ToSuccessor};
use crate::admin::CLOSES_WITHIN;
use crate::fleet::Fleet;
use crate::fleet::dispatch::Update;
use crate::fleet::handover::Stage;
use crate::fleet::holdings::{Holdings, LiveRun};
use crate::fleet::operation::{Fault, Reporter};
use crate::host::processes::link::Receiver;
use crate::host::processes::same_user;
use crate::net::server::{Drain, LAST_REPLIES_TIMEOUT};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REPORT_EVERY: Duration = Duration::from_millis(100);

pub struct Retirement {
    pub fleet: Arc<Fleet>,
    /// The runs as they were at the hand-over.
    pub runs: BTreeMap<u64, LiveRun>,
    pub updates: mpsc::Receiver<Update>,
    pub successor: UnixStream,
    /// For the operator, once the successor serves.
    pub verdict: String,
    /// `Some` in gpulb's first process: its link to whichever process serves.
    pub server: Option<UnixStream>,
}

impl Retirement {
    /// Resolves when this process has no connection and no request left.
    pub async fn finish_requests(mut self, drain: &Drain, reporter: Reporter) {
        let mut draining = pin!(drain.run_gently());
        // The first poll stops the listeners.
        let is_drained = futures_util::future::poll_immediate(draining.as_mut()).await.is_some();
        let link = self.introduce(&self.successor).await;
        let verdict = match link {
            Some(_) => Ok(self.verdict.clone()),
            None => Err((Fault::Failed, "the new process has ended just after it took over; see the log".to_owned())),
        };
        tokio::spawn(async move {
            // The operator's next command must reach the new process, also on a connection that was open.
            sleep(CLOSES_WITHIN).await;
            reporter.finish(verdict);
        });
        if self.report_until_done(link, drain, is_drained).await.is_some() {
            return info!("pid {} has finished its requests", std::process::id());
        }
        self.fleet.handover.enter(Stage::Abandoned);
        if !drain.out_of_time.is_cancelled() {
            warn!("the process that took over has ended, so this one stops too");
            drain.is_idle.cancel();
            let _ = timeout(self.fleet.routing.load().settings.shutdown.grace, drain.run()).await;
        }
        drain.give_up();
        self.runs
            .values()
            .for_each(|run| run.generation.endpoint.cut("gpulb is shutting down, and shutdown.grace ran out"));
        let _ = timeout(LAST_REPLIES_TIMEOUT, drain.run()).await;
    }

    /// Resolves once the process at the link's other end counts this process's requests.
    async fn introduce(&self, link: &UnixStream) -> Option<Receiver> {
        let mut link = Receiver::new(link).ok()?;
        link.reply(&ToSuccessor::Holdings(self.fleet.holdings(&self.runs))).await.ok()?;
        matches!(link.next().await?, ToPredecessor::Counted).then_some(link)
    }

    /// Returns `None` if the successor has ended, or has given up on the requests.
    async fn report_until_done(&mut self, link: Option<Receiver>, drain: &Drain, mut is_drained: bool) -> Option<()> {
        let (mut link, mut told, mut updates) = (link?, None, Vec::new());
        loop {
            tokio::select! {
                () = drain.run(), if !is_drained => is_drained = true,
                1.. = self.updates.recv_many(&mut updates, usize::MAX) => {}
                () = sleep(REPORT_EVERY) => {}
                order = link.next_known() => match order? {
                    ToPredecessor::Moved(successor) => {
                        let next = self.introduce(&same_user::connect(&successor.socket, CONNECT_TIMEOUT).ok()?).await?;
                        self.fleet.relay_to(successor.relay);
                        // The first link has a second descriptor.
                        let _ = self.successor.shutdown(std::net::Shutdown::Both);
                        (link, told) = (next, None);
                    }
                    ToPredecessor::Cut(run) => {
                        self.runs.get(&run).inspect(|run| run.generation.endpoint.cut("the worker was stopped"));
                    }
                    ToPredecessor::EndHeartbeats => drain.is_idle.cancel(),
                    ToPredecessor::GiveUp => {
                        drain.give_up();
                        return None;
                    }
                    ToPredecessor::Counted => {}
                },
            }
            // An idle connection would occupy a server that has one thread, and would keep Triton from exiting.
            self.runs.values().for_each(|run| run.generation.endpoint.close_idle_connections());
            let holdings = self.fleet.holdings(&self.runs);
            updates.extend(std::iter::from_fn(|| self.updates.try_recv().ok()));
            for line in self.lines(updates.drain(..), &holdings, told.as_ref()) {
                link.reply(&line).await.ok()?;
            }
            if is_drained && holdings.is_empty() {
                return Some(());
            }
            told = Some(holdings);
        }
    }

    fn lines(
        &self,
        updates: impl Iterator<Item = Update>,
        holdings: &Holdings,
        told: Option<&Holdings>,
    ) -> Vec<ToSuccessor> {
        let bound = updates
            .filter_map(|update| if let Update::Bound(it) = update { Some(ToSuccessor::Bound(it)) } else { None });
        let usage = Some(self.fleet.usage.take_rows()).filter(|rows| !rows.is_empty()).map(ToSuccessor::Usage);
        let is_news = told != Some(holdings) || holdings.shows_activity();
        bound.chain(usage).chain(is_news.then(|| ToSuccessor::Holdings(holdings.clone()))).collect()
    }
}
