//! E2B's calls on files, except reading, writing and watching.

use std::collections::BTreeMap;

use axum::Json;
use embercell_types::sandbox::{FileEntry, FileKind};
use embercell_vmm_manager::error::{Error, FileProblem};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::Guest;
use crate::{Payload, Problem};

/// The prefix of the extended attributes that hold a file's metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";

type Answer = Result<Json<Value>, Problem>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

pub fn name_of(entry: &FileEntry) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

pub fn metadata_of(entry: &FileEntry) -> BTreeMap<&str, &String> {
    entry
        .attributes
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(METADATA_PREFIX)?, value)))
        .collect()
}

/// E2B's messages have no place for the exact bytes of a name that is not UTF-8.
pub fn require_text(shown: &str, exact_bytes: Option<&String>) -> Result<(), Problem> {
    exact_bytes.map_or(Ok(()), |_| {
        Err(Problem::invalid("path", format!("the name {shown} is not UTF-8; rename it with a command")))
    })
}

pub fn described(entry: &FileEntry) -> Result<Value, Problem> {
    require_text(&entry.path, entry.path_base64.as_ref())?;
    require_text(entry.link_target.as_deref().unwrap_or_default(), entry.link_target_base64.as_ref())?;
    let mode = u32::from_str_radix(&entry.mode, 8).unwrap_or(0) & 0o777;
    let is_link = entry.link_target.is_some();
    let (kind, letter) = match entry.kind {
        FileKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
        FileKind::Other if is_link => ("FILE_TYPE_SYMLINK", 'L'),
        // The SDKs leave an entry of no type out of a list.
        FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
    };
    let rights = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, right)| if mode & (0o400 >> index) == 0 { '-' } else { right });
    Ok(json!({
        "name": name_of(entry), "type": kind, "path": entry.path, "size": entry.size_bytes.min(i64::MAX as u64).to_string(),
        "mode": mode, "permissions": String::from_iter([if is_link { 'L' } else { letter }].into_iter().chain(rights)),
        "owner": entry.owner, "group": entry.group, "modifiedTime": entry.modified_at,
        "symlinkTarget": entry.link_target, "isSymlink": is_link, "metadata": metadata_of(entry),
    }))
}

pub async fn stat(guest: Guest, body: Payload) -> Answer {
    let path = guest.resolve(&body.json::<Request>().await?.path)?;
    Ok(Json(json!({"entry": described(&guest.files()?.describe(&path).await?)?})))
}

pub async fn make_dir(guest: Guest, body: Payload) -> Answer {
    let path = guest.resolve(&body.json::<Request>().await?.path)?;
    Ok(Json(json!({"entry": described(&guest.files()?.make_folder(&path).await?)?})))
}

pub async fn rename(guest: Guest, body: Payload) -> Answer {
    let Request { path, destination, .. } = body.json().await?;
    let moved = guest.files()?.rename(&guest.resolve(&path)?, &guest.resolve(&destination)?).await?;
    Ok(Json(json!({"entry": described(&moved)?})))
}

pub async fn list_dir(guest: Guest, body: Payload) -> Answer {
    let Request { path, depth, .. } = body.json().await?;
    let entries = guest.files()?.list(&guest.resolve(&path)?, depth.max(1)).await?;
    Ok(Json(json!({"entries": entries.iter().map(described).collect::<Result<Vec<_>, _>>()?})))
}

pub async fn remove(guest: Guest, body: Payload) -> Answer {
    let Request { path, .. } = body.json().await?;
    // In other calls an empty path means the working folder, which must not be removed by mistake.
    if path.is_empty() {
        return Err(Problem::invalid("path", "is empty"));
    }
    match guest.files()?.remove(&guest.resolve(&path)?, true).await {
        Ok(()) | Err(Error::File(FileProblem::NotFound, _)) => Ok(Json(json!({}))),
        Err(error) => Err(error.into()),
    }
}
