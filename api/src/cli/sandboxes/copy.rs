//! Copies a file or a folder into a sandbox or out of it, and places it as `cp -r` does.

use std::fs::{self, File, Permissions};
use std::io::{BufReader, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use embercell_client::{Client, Problem};
use embercell_types::sandbox::{FileEntry, FileKind};
use embercell_types::text::printable;
use reqwest::{Method, RequestBuilder};
use tar::EntryType;

use super::remote::Remote;
use crate::cli::copy_in;

/// A path in a sandbox.
struct RemotePath<'a> {
    sandbox: Remote<'a>,
    path: String,
    user: Option<&'a str>,
}

pub async fn run(client: &Client, source: &str, destination: &str, user: Option<&str>) -> Result<()> {
    let remote = |text: &str| {
        let (id, path) = text.split_once(':')?;
        let path = if path.is_empty() { "." } else { path }.to_owned();
        Some(RemotePath { sandbox: Remote::new(client, id.parse().ok()?), path, user })
    };
    match (remote(source), remote(destination)) {
        (None, Some(remote)) => {
            copy_in(source, remote).await.with_context(|| format!("cannot copy {source}"))
        }
        (Some(remote), None) => {
            copy_out(&remote, destination.as_ref()).await.with_context(|| format!("cannot copy {source}"))
        }
        _ => bail!("one side must be ID:PATH, with the id of a sandbox, and the other a local path"),
    }
}

/// Absent for `.`, `..` and `/`, whose content is copied in place of themselves.
fn name_of(path: &str) -> Option<&str> {
    path.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".."))
}

impl RemotePath<'_> {
    fn request(&self, method: Method, route: &[&str]) -> RequestBuilder {
        self.sandbox.request(method, route).query(&[("path", Some(&*self.path)), ("user", self.user)])
    }

    async fn describe(&self) -> Result<FileEntry> {
        Ok(self.sandbox.client.send(self.request(Method::GET, &["files", "info"])).await?.json().await?)
    }

    async fn fetch(&self, route: &[&str], mut file: &File) -> Result<()> {
        let mut response =
            self.sandbox.client.send_without_deadline(self.request(Method::GET, route)).await?;
        while let Some(bytes) =
            response.chunk().await.context("it broke off, perhaps at a large file that shrank meanwhile")?
        {
            file.write_all(&bytes)?;
        }
        Ok(())
    }
}

async fn copy_in(source: &str, mut remote: RemotePath<'_>) -> Result<()> {
    let metadata = fs::metadata(source)?;
    let is_into_folder = match remote.describe().await {
        Err(error) if Problem::is(&error, "file_not_found") => remote.path.ends_with('/'),
        found => found?.kind == FileKind::Folder,
    };
    if let Some(name) = name_of(source).filter(|_| is_into_folder) {
        remote.path = format!("{}/{name}", remote.path);
    }
    let client = remote.sandbox.client;
    let mode = [("mode", format!("{:04o}", metadata.permissions().mode() & 0o777))];
    match metadata.is_dir() {
        true => {
            client
                .send_file(&copy_in::packed(source.as_ref())?, || {
                    remote.request(Method::PUT, &["files", "archive"])
                })
                .await
        }
        false => {
            client
                .send_file(&copy_in::rereadable(source.as_ref())?, || {
                    remote.request(Method::PUT, &["files"]).query(&mode)
                })
                .await
        }
    }
    .map(drop)
}

async fn copy_out(remote: &RemotePath<'_>, destination: &Path) -> Result<()> {
    let entry = remote.describe().await?;
    // The name is the one that the user gave, and never the guest's.
    let is_into_folder = destination.is_dir() || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    let target = name_of(&remote.path)
        .filter(|_| is_into_folder)
        .map_or(destination.into(), |name| destination.join(name));
    let parent = target.parent().filter(|parent| *parent != Path::new("")).unwrap_or(".".as_ref());
    fs::create_dir_all(parent)?;
    if entry.kind == FileKind::Folder {
        let mut archive = tempfile::tempfile_in(parent).or_else(|_| tempfile::tempfile())?;
        remote.fetch(&["files", "archive"], &archive).await?;
        archive.rewind()?;
        embercell_archive::check(BufReader::new(&archive))?;
        archive.rewind()?;
        return unpack(archive, &target);
    }
    let is_executable = u32::from_str_radix(&entry.mode, 8).is_ok_and(|mode| mode & 0o100 != 0);
    let file = tempfile::Builder::new().permissions(usual_mode(is_executable)).tempfile_in(parent)?;
    remote.fetch(&["files"], file.as_file()).await?;
    Ok(file.persist(target).map(drop)?)
}

/// Returns the mode for a new file, before the umask is applied.
fn usual_mode(is_executable: bool) -> Permissions {
    Permissions::from_mode(if is_executable { 0o777 } else { 0o666 })
}

/// The archive is the guest's. It makes only files, folders and links, and nothing is written through a link.
fn unpack(archive: impl std::io::Read, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    embercell_archive::for_each_entry(archive, |mut entry| {
        let relative = entry.path()?.into_owned();
        let kind = entry.header().entry_type();
        let shown = printable(&relative.to_string_lossy(), 200);
        ensure!(
            relative.components().all(|part| matches!(part, Component::Normal(_))),
            "{shown} leaves the folder"
        );
        let through_links = relative.ancestors().skip(usize::from(kind != EntryType::Directory));
        let mut through_links =
            through_links.filter(|part| *part != Path::new("")).map(|part| folder.join(part));
        ensure!(!through_links.any(|part: PathBuf| part.is_symlink()), "{shown} is behind a link");
        let target = folder.join(&relative);
        let parent =
            target.parent().filter(|_| target != folder).with_context(|| format!("{shown} has no name"))?;
        fs::create_dir_all(parent)?;
        match (kind, entry.link_name()?.map(|link| link.into_owned())) {
            (EntryType::Directory, _) => fs::create_dir_all(&target)?,
            (EntryType::Symlink, Some(link)) => {
                let _ = fs::remove_file(&target);
                std::os::unix::fs::symlink(link, &target)?;
            }
            (EntryType::Regular | EntryType::GNUSparse, _) => {
                let mode = usual_mode(entry.header().mode()? & 0o100 != 0);
                let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(parent)?;
                std::io::copy(&mut entry, &mut file)?;
                file.persist(&target)?;
            }
            _ => bail!("{shown} is neither a file, a folder nor a link"),
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive_of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, link) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6777);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, &[][..]).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn a_guests_archive_writes_nothing_outside_its_folder_and_nothing_setuid() {
        let file = EntryType::Regular;
        let link = EntryType::Symlink;
        for (entries, is_taken) in [
            (&[(file, "../outside", "")][..], false),
            (&[(link, "up", ".."), (file, "up/outside", "")], false),
            (&[(link, "up", ".."), (EntryType::Directory, "up/outside", "")], false),
            (&[(EntryType::Link, "hard", "/etc/passwd")], false),
            (&[(EntryType::Char, "device", "")], false),
            (&[(link, "name", "../outside"), (file, "name", "")], true),
        ] {
            let top = tempfile::tempdir().unwrap();
            let folder = top.path().join("folder");
            assert_eq!(unpack(&archive_of(entries)[..], &folder).is_ok(), is_taken, "{entries:?}");
            assert_eq!(fs::read_dir(&top).unwrap().count(), 1, "{entries:?}");
            if is_taken {
                assert_eq!(
                    folder.join("name").symlink_metadata().unwrap().permissions().mode() & 0o177100,
                    0o100100
                );
            }
        }
    }
}
