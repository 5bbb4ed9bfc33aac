//! Formats styled cells and tables for a terminal.

use ratatui::style::{Color, Modifier, Style};
use ratatui::text::{Line, Span};

use crate::telemetry::printable;

pub(super) const NONE: &str = "-";
pub(super) const GOOD: Style = Style::new().fg(Color::Green);
pub(super) const BUSY: Style = Style::new().fg(Color::Yellow);
pub(super) const BAD: Style = Style::new().fg(Color::Red);
pub(super) const OWN: Style = Style::new().fg(Color::Cyan);
pub(super) const FOREIGN: Style = Style::new().fg(Color::Magenta);
const HEADING: Style = Style::new().add_modifier(Modifier::BOLD);

pub(super) type Cell = Span<'static>;

pub(super) fn to_text(line: &Line, is_coloured: bool) -> String {
    let paint = |span: &Span| {
        let code = match span.style {
            _ if !is_coloured => return span.content.to_string(),
            HEADING => 1,
            BAD => 31,
            GOOD => 32,
            BUSY => 33,
            FOREIGN => 35,
            OWN => 36,
            _ => return span.content.to_string(),
        };
        format!("\x1b[{code}m{}\x1b[0m", span.content)
    };
    line.spans.iter().map(paint).collect::<String>().trim_end().to_owned()
}

/// Formats a table, with an empty line before it. Returns no lines if there are no rows.
pub(super) fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [Cell; N]>) -> Vec<Line<'static>> {
    let rows: Vec<_> = std::iter::once(headings.map(|heading| cell(heading, HEADING))).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let pad = |(cell, width): (Cell, usize)| {
        let spaces = " ".repeat(width - cell.width() + 2);
        [cell, spaces.into()]
    };
    if rows.len() == 1 {
        return Vec::new();
    }
    let lines = rows.into_iter().map(|row| row.into_iter().zip(widths).flat_map(pad).collect());
    std::iter::once(Line::default()).chain(lines).collect()
}

pub(super) fn cell(text: impl ToString, style: Style) -> Cell {
    Span::styled(printable(&text.to_string()).replace(['\n', '\t'], " "), style)
}

pub(super) fn plain(text: impl ToString) -> Cell {
    cell(text, Style::new())
}

pub(super) fn or_none(value: Option<impl ToString>) -> Cell {
    value.map_or_else(|| plain(NONE), plain)
}
