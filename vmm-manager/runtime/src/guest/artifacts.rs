//! Brings files out of a sandbox. They are stored by number, so no name from the guest touches a host path.

use std::collections::BTreeSet;
use std::path::PathBuf;

use bytes::BytesMut;
use embercell_protocol::files::{Omission, Outgoing, Selection};
use embercell_protocol::frame;

use embercell_protocol::pattern::{self, Pattern};
use embercell_sys::error::IoContext;
use embercell_sys::files::make_private_folder;
use embercell_sys::threads::blocking;
use embercell_types::digest::Hasher;
use embercell_types::record::{Artifact, OmittedArtifact};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;

use super::fault::Fault;

/// Each file extends the transfer's deadline as much as this many bytes do, however small it is.
const FILE_COST_BYTES: usize = 16 << 10;

/// The artifacts collected so far. The lists stay valid if the transfer breaks off.
pub struct Collection {
    /// The artifact at position `n` is the file `n` in here.
    folder: PathBuf,
    pub(super) selection: Selection,
    pub artifacts: Vec<Artifact>,
    pub omitted: Vec<OmittedArtifact>,
    patterns: Vec<Pattern>,
    seen: BTreeSet<String>,
    received_bytes: u64,
    /// The first bytes of a record that has not fully arrived.
    unread: BytesMut,
    current: Option<(Artifact, File, Hasher)>,
}

fn broken(what: &str) -> Fault {
    Fault::Agent(format!("it sent {what}"))
}

impl Collection {
    pub fn new(folder: PathBuf, selection: Selection) -> Self {
        Self {
            folder,
            patterns: selection.patterns.iter().filter_map(|text| Pattern::parse(text).ok()).collect(),
            selection,
            artifacts: Vec::new(),
            omitted: Vec::new(),
            seen: BTreeSet::new(),
            received_bytes: 0,
            unread: BytesMut::new(),
            current: None,
        }
    }

    /// Records that more files may have matched than were collected.
    pub fn mark_incomplete(&mut self) {
        let omit = |path: &String| OmittedArtifact { path: path.clone(), reason: "collection_failed".into() };
        self.omitted.extend(self.selection.patterns.iter().map(omit));
        if self.current.take().is_some() {
            let _ = std::fs::remove_file(self.next_file());
        }
    }

    fn next_file(&self) -> PathBuf {
        self.folder.join(self.artifacts.len().to_string())
    }

    pub(super) fn is_between_files(&self) -> bool {
        self.unread.is_empty() && self.current.is_none()
    }

    /// Takes the next bytes from the guest. Returns the progress made, in bytes. The selection's limits bound the
    /// total.
    pub async fn receive(&mut self, bytes: &[u8]) -> Result<usize, Fault> {
        self.unread.extend_from_slice(bytes);
        let mut progress = 0;
        while let Some(record) = frame::decode(&mut self.unread).map_err(|_| broken("a malformed record"))? {
            progress += self.take(record).await?;
        }
        Ok(progress)
    }

    async fn take(&mut self, record: Outgoing) -> Result<usize, Fault> {
        match record {
            Outgoing::Begin { path, mode } => self.begin(path, mode).await.map(|()| FILE_COST_BYTES),
            Outgoing::Chunk(bytes) => {
                let (artifact, file, hasher) =
                    self.current.as_mut().ok_or_else(|| broken("bytes of no file"))?;
                self.received_bytes += bytes.len() as u64;
                if self.received_bytes > self.selection.max_bytes {
                    return Err(broken("more bytes than it may"));
                }
                artifact.size_bytes += bytes.len() as u64;
                hasher.update(&bytes);
                file.write_all(&bytes).await.doing("store an artifact")?;
                Ok(bytes.len())
            }
            Outgoing::Complete => {
                let (artifact, mut file, hasher) =
                    self.current.take().ok_or_else(|| broken("the end of no file"))?;
                file.flush().await.doing("store an artifact")?;
                self.artifacts.push(Artifact { sha256: hasher.finish(), ..artifact });
                Ok(0)
            }
            Outgoing::Omitted { mut path, reason } => {
                if self.current.take().is_some() {
                    let _ = tokio::fs::remove_file(self.next_file()).await;
                }
                if self.omitted.len() < self.selection.max_files as usize + self.patterns.len() {
                    path.truncate(path.floor_char_boundary(4096));
                    self.omitted.push(OmittedArtifact { path, reason: name_of(reason).into() });
                }
                Ok(0)
            }
        }
    }

    /// Callers save artifacts under these names, so a guest must not slip in one that nobody asked for.
    async fn begin(&mut self, path: String, mode: u32) -> Result<(), Fault> {
        let is_clean =
            pattern::normalize(&path).is_ok_and(|clean| clean == path && clean != "." && clean != "/");
        if !is_clean || !self.patterns.iter().any(|pattern| pattern.selects(&path)) {
            return Err(broken("a file that was not asked for"));
        }
        if self.current.is_some() || !self.seen.insert(path.clone()) {
            return Err(broken("a file twice, or inside another"));
        }
        if self.seen.len() > self.selection.max_files as usize {
            return Err(broken("more files than it may"));
        }
        let folder = self.folder.clone();
        let target = self.next_file();
        let create = move || make_private_folder(&folder).and_then(|()| std::fs::File::create(target));
        let file = File::from_std(blocking(create).await.doing("store an artifact")?);
        let artifact =
            Artifact { path, size_bytes: 0, sha256: String::new(), mode: format!("{:04o}", mode & 0o777) };
        self.current = Some((artifact, file, Hasher::default()));
        Ok(())
    }
}

fn name_of(reason: Omission) -> &'static str {
    match reason {
        Omission::NotFound => "not_found",
        Omission::NotAFile => "not_a_file",
        Omission::Unreadable => "unreadable",
        Omission::InvalidName => "invalid_name",
        Omission::TooLarge => "too_large",
        Omission::TooMany => "too_many",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn begin(path: &str) -> Outgoing {
        Outgoing::Begin { path: path.into(), mode: 0o104_755 }
    }

    fn chunk(length: usize) -> Outgoing {
        Outgoing::Chunk(vec![b'x'; length].into())
    }

    async fn collect(records: Vec<Outgoing>) -> Result<Vec<Artifact>, Fault> {
        let folder = tempfile::tempdir().unwrap();
        let selection = Selection { patterns: vec!["out/**".into()], max_files: 2, max_bytes: 10 };
        let mut collection = Collection::new(folder.path().to_owned(), selection);
        for record in records {
            collection.take(record).await?;
        }
        Ok(collection.artifacts)
    }

    #[tokio::test]
    async fn an_honest_file_is_kept_without_its_setuid_bit() {
        let artifacts = collect(vec![begin("out/a"), chunk(4), chunk(6), Outgoing::Complete]).await.unwrap();
        let sha256 = embercell_types::digest::of_bytes("xxxxxxxxxx");
        assert_eq!(
            artifacts,
            [Artifact { path: "out/a".into(), size_bytes: 10, sha256, mode: "0755".into() }]
        );
    }

    #[tokio::test]
    async fn a_hostile_agent_gets_no_other_name_and_no_more_room() {
        let end = || Outgoing::Complete;
        for records in [
            vec![begin(".bashrc")],
            vec![begin("out/../../.bashrc")],
            vec![begin("/out/a")],
            vec![begin("out/a"), end(), begin("out/a")],
            vec![begin("out/a"), begin("out/b")],
            vec![begin("out/a"), chunk(6), end(), begin("out/b"), chunk(5)],
            vec![begin("out/a"), end(), begin("out/b"), end(), begin("out/c")],
            vec![chunk(1)],
        ] {
            assert!(collect(records.clone()).await.is_err(), "{records:?}");
        }
    }
}
