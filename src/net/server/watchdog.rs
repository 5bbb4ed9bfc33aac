//! Decides when a client connection should close: at a timeout, or because gpulb is shutting down.
//!
//! A connection is polled several times for each request. To save work, the timer and the shutdown signal are polled
//! only after one of them has woken the task, or when the deadline may have moved earlier.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use tokio::time::{Instant, Sleep, sleep};

use super::activity::Activity;
use crate::config::Limits;

struct TimerWaker {
    was_woken: AtomicBool,
    task: Waker,
}

impl Wake for TimerWaker {
    fn wake(self: Arc<Self>) {
        self.was_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

/// Resolves when the connection should close. Always poll this from the same task, and after the connection, because
/// reading moves the deadline.
pub(super) async fn until_due(activity: &Activity, limits: &Limits, mut closing: Pin<&mut impl Future<Output = ()>>) {
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let timer_waker = Arc::new(TimerWaker { was_woken: true.into(), task });
    let (waker, mut timer) = (Waker::from(timer_waker.clone()), pin!(sleep(limits.idle_timeout)));
    poll_fn(|_| {
        let was_woken =
            timer_waker.was_woken.load(Ordering::Relaxed) && timer_waker.was_woken.swap(false, Ordering::Acquire);
        if !was_woken && !activity.is_in_a_head() {
            return Poll::Pending;
        }
        let cx = &mut Context::from_waker(&waker);
        if closing.as_mut().poll(cx).is_ready() {
            Poll::Ready(())
        } else {
            poll_timer(cx, timer.as_mut(), activity, limits)
        }
    })
    .await;
}

/// The timer is never set beyond `idle_timeout` from now, so the end of a request cannot make the timer late.
fn poll_timer(cx: &mut Context<'_>, mut timer: Pin<&mut Sleep>, activity: &Activity, limits: &Limits) -> Poll<()> {
    let deadline = activity.deadline(limits).map(Instant::from);
    if let Some(deadline) = deadline.filter(|deadline| *deadline < timer.deadline()) {
        timer.as_mut().reset(deadline);
    }
    while timer.as_mut().poll(cx).is_ready() {
        let now = Instant::now();
        if deadline.is_some_and(|deadline| deadline <= now) {
            return Poll::Ready(());
        }
        timer.as_mut().reset(deadline.into_iter().fold(now + limits.idle_timeout, Instant::min));
    }
    Poll::Pending
}
