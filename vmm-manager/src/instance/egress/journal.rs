//! What a sandbox's gateways have reported, kept beside the sandbox for the daemon that adopts it.

use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use embercell_egress::synthetic_addresses::SyntheticAddresses;
use embercell_egress::wire::Report;
use embercell_sys::files::{read_json, write_json};
use embercell_sys::threads::{blocking, lock};
use embercell_types::egress::destination::Name;
use embercell_types::egress::ledger::Ledger;
use serde::{Deserialize, Serialize};

const FILE: &str = "egress.json";
/// A guest can cause a report with each lookup. A report that is not saved is saved with the next, within a second.
const SAVE_AT_MOST_EVERY: Duration = Duration::from_millis(500);

pub struct Journal {
    pub(super) notes: Arc<Mutex<Notes>>,
    path: PathBuf,
    is_saved: bool,
    saved_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Notes {
    pub ledger: Ledger,
    pub addresses: SyntheticAddresses,
}

/// The addresses that a guest has been given for names.
pub type GivenAddresses = Vec<(Ipv4Addr, Name)>;

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    ledger: Ledger,
    #[serde(rename = "stand_ins")]
    addresses: GivenAddresses,
}

impl Journal {
    /// `folder` is the sandbox's.
    pub fn new(folder: &Path) -> Self {
        Self { notes: Arc::default(), path: folder.join(FILE), is_saved: true, saved_at: None }
    }

    /// For a guest that comes back from disk, and may still hold these addresses.
    pub fn knowing(mut self, addresses: GivenAddresses) -> Self {
        self.add(Report { addresses, ..Report::default() });
        self
    }

    /// It is incomplete whatever it holds: nobody heard the lookups that came while there was no daemon.
    pub fn recover(folder: &Path) -> Self {
        let mut journal = Self::new(folder);
        let saved = read_json(&journal.path);
        let Saved { ledger, addresses } = saved.unwrap_or_default();
        journal.add(Report { ledger: Ledger { incomplete: true, ..ledger }, addresses, ..Report::default() });
        journal
    }

    pub fn ledger(&self) -> Ledger {
        lock(&self.notes).ledger.clone()
    }

    pub(super) fn add(&mut self, Report { ledger, addresses, .. }: Report) {
        self.is_saved &= ledger == Ledger::default() && addresses.is_empty();
        let mut notes = lock(&self.notes);
        notes.ledger.add(ledger);
        addresses.into_iter().for_each(|(address, name)| notes.addresses.insert(address, name));
    }

    pub(super) async fn save_if_due(&mut self) -> io::Result<()> {
        if self.saved_at.is_none_or(|time| time.elapsed() >= SAVE_AT_MOST_EVERY) {
            self.save().await
        } else {
            Ok(())
        }
    }

    pub(super) async fn save(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_saved, true) {
            return Ok(());
        }
        self.saved_at = Some(Instant::now());
        let (ledger, path) = (self.ledger(), self.path.clone());
        let saved = Saved { ledger, addresses: lock(&self.notes).addresses.all() };
        blocking(move || write_json(&path, &saved)).await
    }
}
