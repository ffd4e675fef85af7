//! Links entries by their hashes, and checks the links.

use std::collections::BTreeMap;

use embercell_types::digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::events::PRUNED;
use super::{Entry, Event};

/// The newest entry of a node's chain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub number: u64,
    pub sha256: String,
}

impl Default for Head {
    fn default() -> Self {
        Self { number: 0, sha256: "0".repeat(64) }
    }
}

impl Head {
    pub fn followed_by(self, node: &str, time: Timestamp, event: Event) -> Entry {
        let entry = Entry {
            node: node.to_owned(),
            number: self.number + 1,
            time,
            event,
            previous_sha256: self.sha256,
            sha256: String::new(),
        };
        Entry { sha256: hash(json!(entry)), ..entry }
    }
}

/// Hashes JSON and not an [`Entry`], so that the hash covers the fields of later releases too.
fn hash(mut entry: Value) -> String {
    entry.as_object_mut().and_then(|fields| fields.remove("sha256"));
    entry.sort_all_objects();
    digest::of_bytes(entry.to_string())
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Broken {
    #[error("an entry cannot be read: {0}")]
    Unreadable(String),
    #[error("entry {0} has been changed: it does not match its hash")]
    Changed(u64),
    #[error("entry {0} does not follow from the one before it: one was removed, added or rewritten")]
    Unlinked(u64),
    #[error("the entries before {0} are missing, and retention did not remove them")]
    StartMissing(u64),
}

#[derive(Deserialize)]
struct Link {
    node: String,
    #[serde(flatten)]
    head: Head,
    previous_sha256: String,
}

struct Segment {
    /// The number of the first entry that was seen.
    first: u64,
    pruned_through: u64,
    head: Head,
}

/// Checks whole logs, each node's from its oldest entry on.
#[derive(Default)]
pub struct Chain(BTreeMap<String, Segment>);

impl Chain {
    pub fn extend(&mut self, entry: &Value) -> Result<(), Broken> {
        let Link { node, head, previous_sha256 } =
            Link::deserialize(entry).map_err(|error| Broken::Unreadable(error.to_string()))?;
        if hash(entry.clone()) != head.sha256 {
            return Err(Broken::Changed(head.number));
        }
        let before = Head { number: head.number.saturating_sub(1), sha256: previous_sha256 };
        let segment = self.0.entry(node).or_insert_with(|| Segment {
            first: head.number,
            pruned_through: 0,
            head: if head.number > 1 { before.clone() } else { Head::default() },
        });
        if segment.head != before {
            return Err(Broken::Unlinked(head.number));
        }
        if entry["action"] == PRUNED {
            segment.pruned_through = entry["details"]["through_number"].as_u64().unwrap_or(0);
        }
        segment.head = head;
        Ok(())
    }

    /// Returns the head of each node's chain.
    pub fn finish(self) -> Result<BTreeMap<String, Head>, Broken> {
        let whole = |(node, Segment { first, pruned_through, head })| match first.saturating_sub(1)
            <= pruned_through
        {
            true => Ok((node, head)),
            false => Err(Broken::StartMissing(first)),
        };
        self.0.into_iter().map(whole).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log() -> Vec<Value> {
        let mut head = Head::default();
        let skipped = |count| Event::refusals_skipped(None, count);
        let append = |event| {
            let entry = head.clone().followed_by("n", Timestamp::UNIX_EPOCH, event);
            head = Head { number: entry.number, sha256: entry.sha256.clone() };
            json!(entry)
        };
        [skipped(1), skipped(2), skipped(3), Event::pruned(1)].map(append).into()
    }

    fn check(entries: &[Value]) -> Result<u64, Broken> {
        let mut chain = Chain::default();
        entries.iter().try_for_each(|entry| chain.extend(entry))?;
        Ok(chain.finish()?["n"].number)
    }

    #[test]
    fn only_what_retention_removed_may_be_missing() {
        let log = log();
        assert_eq!([check(&log), check(&log[1..])], [Ok(4), Ok(4)]);
        assert_eq!(check(&log[2..]), Err(Broken::StartMissing(3)));
        assert_eq!(check(&[log[0].clone(), log[2].clone()]), Err(Broken::Unlinked(3)));
        assert_eq!(check(&[log[0].clone(), log[0].clone()]), Err(Broken::Unlinked(1)));
    }

    #[test]
    fn a_change_shows_in_its_entry_or_else_in_the_next() {
        for field in ["details", "added"] {
            let mut log = log();
            log[1][field] = json!(9);
            assert_eq!(check(&log), Err(Broken::Changed(2)));
            log[1]["sha256"] = hash(log[1].clone()).into();
            assert_eq!(check(&log), Err(Broken::Unlinked(3)));
        }
    }
}
