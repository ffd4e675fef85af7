//! Small things that several modules need.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use embercell_images::content_dir::names_in;
use embercell_images::error::{Doing, unless_missing};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs file system work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Most tasks have no files, and should not pay for a trip to another thread to find that out.
pub(crate) async fn blocking_if_there<T: Default + Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if path.try_exists().at("find", &path)? { blocking(move || work(&path)).await } else { Ok(T::default()) }
}

/// For work that moves its thread to another namespace, after which the thread is fit for nothing else.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other("a thread panicked"))?
    })
}

/// One task's panic should not take the others with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// The time, to the millisecond that the store keeps.
pub(crate) fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

pub(crate) fn seconds_from_now(seconds: u32) -> Timestamp {
    now() + SignedDuration::from_secs(seconds.into())
}

/// With no time, it never returns.
pub(crate) async fn until(time: Option<Timestamp>) {
    let Some(time) = time else { return std::future::pending().await };
    tokio::time::sleep(time.duration_since(now()).try_into().unwrap_or_default()).await;
}

/// Stands for a [`Timestamp`] in a schema. schemars does not know this version of jiff.
#[derive(schemars::JsonSchema)]
#[schemars(inline, description = "", extend("format" = "date-time"))]
pub struct DateTime(pub String);

/// Makes a folder, and any missing above it, that only its owner can enter.
pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at("make", path)
}

/// Follows no link inside the folder, and is content if it is already gone.
pub(crate) fn remove_folder(path: &Path) -> io::Result<()> {
    unless_missing(std::fs::remove_dir_all(path)).map(drop).at("remove", path)
}

/// Makes a file's content, or a folder's entries, survive a power cut.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at("sync", path)
}

/// Whole or not at all, should the process die. It does not survive a power cut.
pub(crate) fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension("new");
    std::fs::write(&unfinished, content).and_then(|()| std::fs::rename(&unfinished, path)).at("write", path)
}

/// serde's message could quote a value.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let bytes = std::fs::read(path).at("read", path)?;
    serde_json::from_slice(&bytes).map_err(|_| io::ErrorKind::InvalidData).at("read", path)
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace_file(path, &serde_json::to_vec(value)?)
}

pub fn steers_terminals(character: char) -> bool {
    // These ranges reverse the direction of the text around them.
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes outside text safe for a terminal or a log line, and cuts it to `max_chars`.
pub fn printable(text: &str, max_chars: usize) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == max_chars => return shown + "…",
            _ if steers_terminals(character) => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// Decodes as much as is whole, and says how many bytes that was. Only a character that is cut short at
/// the very end is left over; other invalid bytes become U+FFFD.
pub fn decode_whole_characters(bytes: &[u8]) -> (String, usize) {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut_short = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let length = bytes.len() - if is_cut_short { tail.len() } else { 0 };
    (String::from_utf8_lossy(&bytes[..length]).into_owned(), length)
}

/// Shows and parses a plain enum by its name in JSON.
macro_rules! spelled_as_in_json {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                serde::Serialize::serialize(self, formatter)
            }
        }

        impl std::str::FromStr for $name {
            type Err = serde::de::value::Error;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                serde::Deserialize::deserialize(serde::de::value::StrDeserializer::new(name))
            }
        }
    )*};
}
pub(crate) use spelled_as_in_json;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}", 20), "é\\u{1b}[2J\\n\\u{202e}");
        assert_eq!(printable("abcdef", 3), "abc…");
    }

    #[test]
    fn only_a_character_cut_short_is_held_back() {
        assert_eq!(decode_whole_characters(b"a\xe2\x82"), ("a".to_owned(), 1));
        assert_eq!(decode_whole_characters(b"a\xe2\x82\xac"), ("a€".to_owned(), 4));
        assert_eq!(decode_whole_characters(b"a\xff"), ("a\u{fffd}".to_owned(), 2));
    }
}
