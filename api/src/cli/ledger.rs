//! A task's egress record, in words.

use embercell_types::egress::ledger::{Allowed, Denied, Ledger, OTHERS, Reason};
use embercell_types::text::printable;

const MAX_LINES: usize = 10;

fn destination(host: &str, port: Option<u16>) -> String {
    port.map_or(host.into(), |port| format!("{host}:{port}"))
}

fn times(count: u64) -> String {
    if count > 1 { format!(" {count} times") } else { String::new() }
}

pub fn allowed(row: &Allowed) -> String {
    let Allowed { count, bytes_sent, bytes_received, .. } = row;
    let mut line = format!(
        "{}{}: {bytes_sent} bytes sent, {bytes_received} received",
        destination(&row.host, row.port),
        times(*count)
    );
    line.extend(row.error.iter().map(|error| format!(", {} failed ({error})", row.failed)));
    line.extend(row.secrets.iter().map(|name| format!(", with the secret {name}")));
    line
}

pub fn denied(Denied { host, port, count, reason, .. }: &Denied) -> String {
    if host == OTHERS {
        return format!("other destinations{}", times(*count));
    }
    let known = serde_json::from_value::<Reason>(reason.as_str().into());
    format!(
        "{}{}: {}",
        destination(host, *port),
        times(*count),
        known.map_or(reason.as_str(), |known| known.explanation())
    )
}

/// Prints the denials that the command saw only as resets or unknown names, and the flags that allow them.
pub fn explain(ledger: &Ledger) {
    let failed =
        ledger.allowed.iter().filter_map(|row| Some((destination(&row.host, row.port), row.error.as_ref()?)));
    let failed = failed.map(|(destination, error)| {
        format!("a connection to {destination} failed: {}", error.replace('_', " "))
    });
    let lines: Vec<_> =
        ledger.denied.iter().map(|row| format!("denied {}", denied(row))).chain(failed).collect();
    lines.iter().take(MAX_LINES).for_each(|line| eprintln!("embercell: {}", printable(line, 400)));
    if lines.len() > MAX_LINES {
        eprintln!("embercell: and {} more, which --json shows", lines.len() - MAX_LINES);
    }

    let quoted = |entry: &String| {
        if entry.contains('*') { format!("--allow '{entry}'") } else { format!("--allow {entry}") }
    };
    let mut flags: Vec<_> = ledger.denied.iter().filter_map(|row| row.allow.as_ref().map(quoted)).collect();
    flags.sort();
    flags.dedup();
    if !flags.is_empty() {
        eprintln!("embercell: to allow that, add {}", printable(&flags.join(" "), 4000));
    }
}
