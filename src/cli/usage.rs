//! `gpulb usage`: shows what each API key has used of each upstream.

use super::client::Admin;
use super::table::{or_none, plain, table, to_text};
use super::{Error, print};
use crate::admin::usage::{Report, Row};
use crate::telemetry::takes_colour;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print /api/usage
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: Admin,
}

pub(super) async fn show(Arguments { json, admin }: &Arguments) -> Result<(), Error> {
    let (Report { usage }, text) = admin.read("/api/usage").await?;
    if *json {
        return print(&format!("{:#}\n", serde_json::from_slice::<serde_json::Value>(&text)?));
    }
    if usage.is_empty() {
        return print("no request has been served yet\n");
    }
    let row = |row: &Row| {
        let counted = |number: u64| or_none(Some(number).filter(|_| row.requests_with_tokens > 0));
        [
            or_none(row.key.as_ref()),
            plain(&row.upstream),
            plain(row.requests),
            plain(format!("{:.1}", row.seconds)),
            counted(row.input_tokens),
            counted(row.output_tokens),
            plain(row.requests.saturating_sub(row.requests_with_tokens)),
        ]
    };
    let headings = ["KEY", "UPSTREAM", "REQUESTS", "SECONDS", "TOKENS IN", "TOKENS OUT", "REPLIES WITH NO COUNT"];
    let (lines, is_coloured) = (table(headings, usage.iter().map(row)), takes_colour(&std::io::stdout()));
    print(&lines.iter().skip(1).map(|line| to_text(line, is_coloured) + "\n").collect::<String>())
}
