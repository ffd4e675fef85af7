//! The tools for files.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use embercell_client::{ANSWER_DEADLINE, first_bytes};
use embercell_types::record::Page;
use embercell_types::sandbox::{FileEntry, FileKind};
use embercell_types::text::{decode_whole_characters, printable};
use reqwest::Method;
use rmcp::model::{CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::Deserialize;

use super::workspace::Workspace;
use crate::cli::sandboxes::Remote;

const TEXT_BYTES: usize = 64 << 10;
/// Models take no larger image, once it is in base64.
const IMAGE_BYTES: usize = 3 << 20;
const LISTED_ENTRIES: usize = 500;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    /// Absolute, or under the working folder.
    path: String,
    /// The byte to begin at, for a long text.
    offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Writing {
    /// Absolute, or under the working folder.
    path: String,
    content: String,
    /// The content is bytes in base64, and not text.
    base64: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// The default is the working folder.
    path: Option<String>,
    /// How many levels to go down. The default is 1.
    depth: Option<u32>,
}

fn text(text: String) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

pub async fn read(workspace: &Workspace, Reading { path, offset }: Reading) -> Result<CallToolResult> {
    let sandbox = workspace.open().await?;
    workspace.forget_if_ended(&sandbox, read_from(&sandbox, &path, offset.unwrap_or(0)).await).await
}

async fn read_from(sandbox: &Remote<'_>, path: &str, offset: u64) -> Result<CallToolResult> {
    let response = sandbox.read(&["files"], &[("path", path), ("offset", &offset.to_string())]).await?;
    let bytes = first_bytes(response, IMAGE_BYTES + 1).await?;
    if let Some(kind) = image_type(&bytes).filter(|_| offset == 0) {
        ensure!(
            bytes.len() <= IMAGE_BYTES,
            "the image is over {} MiB; scale it down first",
            IMAGE_BYTES >> 20
        );
        return Ok(CallToolResult::success(vec![ContentBlock::image(BASE64_STANDARD.encode(bytes), kind)]));
    }
    let shown = &bytes[..bytes.len().min(TEXT_BYTES)];
    ensure!(!shown.contains(&0), "it is neither text nor an image; look at it with a command");
    if shown.len() == bytes.len() {
        return Ok(text(String::from_utf8_lossy(shown).into_owned()));
    }
    let (content, length) = decode_whole_characters(shown);
    Ok(text(format!("{content}\n[the file goes on at offset {}]", offset.saturating_add(length as u64))))
}

pub async fn write(
    workspace: &Workspace,
    Writing { path, content, base64 }: Writing,
) -> Result<CallToolResult> {
    ensure!(
        !path.starts_with("~/"),
        "only a shell knows ~; give the path in full, or under the working folder"
    );
    let bytes = match base64 {
        Some(true) => BASE64_STANDARD.decode(content).context("content is not base64")?,
        _ => content.into_bytes(),
    };
    let sandbox = workspace.open().await?;
    let request = || {
        let request = sandbox.request(Method::PUT, &["files"]).query(&[("path", &path)]);
        request.body(bytes.clone()).timeout(ANSWER_DEADLINE)
    };
    let written: FileEntry = workspace
        .forget_if_ended(&sandbox, sandbox.client.send_through_outage(request).await)
        .await?
        .json()
        .await?;
    Ok(text(format!("Wrote {} bytes to {}", written.size_bytes, written.path)))
}

pub async fn list(workspace: &Workspace, Listing { path, depth }: Listing) -> Result<CallToolResult> {
    let sandbox = workspace.open().await?;
    let depth = depth.unwrap_or(1).to_string();
    let listed =
        sandbox.get(&["files", "list"], &[("path", path.as_deref().unwrap_or(".")), ("depth", &depth)]).await;
    let Page::<FileEntry> { items, .. } = workspace.forget_if_ended(&sandbox, listed).await?;
    let mut lines = Vec::from_iter(items.iter().take(LISTED_ENTRIES).map(|entry| {
        let path = printable(&entry.path, 1000);
        if entry.kind == FileKind::Folder {
            format!("{path}/")
        } else {
            format!("{path} ({} bytes)", entry.size_bytes)
        }
    }));
    match items.len() {
        0 => lines.push("[it is empty]".into()),
        count if count > LISTED_ENTRIES => lines.push(format!("[and {} more]", count - LISTED_ENTRIES)),
        _ => {}
    }
    Ok(text(lines.join("\n")))
}
