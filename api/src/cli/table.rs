//! Prints results for people, or as JSON for programs.

use std::io::{self, Write};

use embercell_types::text::{has_terminal_controls, printable};
use serde::Serialize;

pub const CELL_CHARS: usize = 140;

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn joined(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

pub fn time(at: jiff::Timestamp) -> String {
    at.strftime("%FT%TZ").to_string()
}

pub fn print_with_header<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    print([header.map(String::from)].into_iter().chain(rows), CELL_CHARS)
}

pub fn print<const N: usize>(
    rows: impl IntoIterator<Item = [String; N]>,
    cell_chars: usize,
) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell, cell_chars))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(io::stdout(), "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable_json(&serde_json::to_string_pretty(value)?))
}

/// Escapes the control characters that JSON allows unescaped in a string.
pub fn printable_json(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut shown, character| {
        match character != '\n' && has_terminal_controls(character) {
            true => shown += &format!("\\u{:04x}", u32::from(character)),
            false => shown.push(character),
        }
        shown
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_value_and_steers_no_terminal() {
        let json = serde_json::to_string_pretty(&["é\u{9b}31m\u{202e}\u{7f}\n"]).unwrap();
        assert_eq!(printable_json(&json), "[\n  \"é\\u009b31m\\u202e\\u007f\\n\"\n]");
    }
}
