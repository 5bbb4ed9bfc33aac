//! `gpulb top`: shows the live status in the terminal.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::select_all;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};
use rustix::process::{Signal, getpid, kill_process};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::client::Admin;
use super::{Error, block_on, inspect, overview, table};
use crate::admin::status::Status;
use crate::telemetry::takes_colour;

const REFRESH_EVERY: Duration = Duration::from_secs(1);
/// After this time without an answer, show an error, so that an old status does not look live.
const TIMEOUT: Duration = Duration::from_secs(2);
const SIDEWAYS_STEP: u16 = 8;
const HELP: &str = "q quits, arrows scroll. RUN: in flight. WAIT: queued. Rates: last 10 s.";

type Lines = Vec<Line<'static>>;

pub(super) fn run(admin: Admin) -> Result<(), Error> {
    if !io::stdout().is_terminal() {
        return block_on(inspect::status(&inspect::Status { json: false, admin }));
    }
    block_on(async {
        // Connect before taking over the screen, so that a wrong address is an ordinary error.
        let (status, _) = admin.read::<Status>("/api/status").await?;
        let (latest, shown) = watch::channel(overview::of(&status));
        let mut terminal = ratatui::try_init()?;
        let outcome = tokio::select! {
            outcome = show(&mut terminal, shown) => outcome,
            () = follow(&admin, latest) => Ok(()),
        };
        // `restore` would panic on a terminal that has hung up.
        let _ = ratatui::try_restore();
        Ok::<_, Error>(outcome?)
    })
}

/// Polls the status, and keeps polling while gpulb restarts.
async fn follow(admin: &Admin, latest: watch::Sender<Lines>) {
    loop {
        tokio::time::sleep(REFRESH_EVERY).await;
        let late = |_| Err(anyhow!("gpulb does not answer").into());
        latest.send_replace(match timeout(TIMEOUT, admin.read::<Status>("/api/status")).await.unwrap_or_else(late) {
            Ok((status, _)) => overview::of(&status),
            Err(error) => overview::paragraph(&error.into_message().replace("; ", "\n"), table::BAD),
        });
    }
}

async fn show(terminal: &mut DefaultTerminal, mut lines: watch::Receiver<Lines>) -> io::Result<()> {
    let (mut events, mut scroll) = (read_events()?, (0, 0));
    let endings = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()].map(signal);
    let mut endings = endings.into_iter().collect::<io::Result<Vec<_>>>()?;
    loop {
        let page = terminal.draw(|frame| draw(frame, lines.borrow_and_update().clone(), &mut scroll))?.area.height;
        let event = tokio::select! {
            event = events.recv() => event,
            _ = lines.changed() => continue,
            _ = select_all(endings.iter_mut().map(|ending| Box::pin(ending.recv()))) => None,
        };
        let Some(event) = event else { return Ok(()) };
        let (Event::Key(KeyEvent { code, modifiers, .. }), (down, right)) = (event, &mut scroll) else { continue };
        match code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Char('z') if modifiers == KeyModifiers::CONTROL => {
                ratatui::try_restore()?;
                terminal.show_cursor()?;
                kill_process(getpid(), Signal::TSTP)?;
                *terminal = ratatui::try_init()?;
            }
            KeyCode::Home => scroll = (0, 0),
            KeyCode::End => *down = u16::MAX,
            KeyCode::Down | KeyCode::Char('j') => *down = down.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => *down = down.saturating_sub(1),
            KeyCode::PageDown => *down = down.saturating_add(page),
            KeyCode::PageUp => *down = down.saturating_sub(page),
            KeyCode::Right => *right = right.saturating_add(SIDEWAYS_STEP),
            KeyCode::Left => *right = right.saturating_sub(SIDEWAYS_STEP),
            _ => {}
        }
    }
}

fn read_events() -> io::Result<mpsc::Receiver<Event>> {
    let (sender, events) = mpsc::channel(16);
    let read = move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().spawn(read).map(|_| events)
}

fn draw(frame: &mut Frame, mut lines: Lines, (down, right): &mut (u16, u16)) {
    let [body, foot] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let beyond = |size: usize, room: u16| u16::try_from(size).unwrap_or(u16::MAX / 2).saturating_sub(room);
    *down = beyond(lines.len(), body.height).min(*down);
    *right = beyond(lines.iter().map(Line::width).max().unwrap_or(0), body.width).min(*right);
    let is_coloured = takes_colour(&io::stdout());
    if !is_coloured {
        lines.iter_mut().flat_map(|line| &mut line.spans).for_each(|span| span.style = Style::new());
    }
    frame.render_widget(Paragraph::new(lines).scroll((*down, *right)), body);
    frame.render_widget(if is_coloured { HELP.dim() } else { HELP.into() }, foot);
}
