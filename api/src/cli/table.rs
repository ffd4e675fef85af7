//! Prints results for people, or as JSON for programs.

use std::io::{self, Write};

use embercell_vmm_manager::util::printable;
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
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}
