//! What a caller sends in: variables, files and standard input. None of it outlives the task's run.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use embercell_protocol::pattern;
use embercell_types::request::{FileRequest, Object, TaskRequest};
use uuid::Uuid;

use crate::job::{Job, check_exec_strings};
use crate::refusal::{Refusal, require};

const MAX_FILES: usize = 10_000;

/// No `Debug`: nothing here may reach a log.
#[derive(Default)]
pub struct Inputs {
    pub env: BTreeMap<String, String>,
    pub files: Vec<(InputFile, Content)>,
    pub stdin: Option<Content>,
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputFile {
    Plain { path: String, mode: u32 },
    Tar { folder: String },
}

#[derive(PartialEq)]
pub enum Content {
    Inline(Vec<u8>),
    /// `field` is the request field that named the upload, for error messages.
    Upload {
        id: Uuid,
        field: String,
    },
}

impl Inputs {
    pub(super) fn resolve(request: TaskRequest, job: &Job) -> Result<Self, Refusal> {
        let env = request.env.unwrap_or_default();
        check_env(&env)?;

        let files = request.files.unwrap_or_default();
        require(files.len() <= MAX_FILES, "files", format!("has more than {MAX_FILES} entries; send a tar"))?;
        let files = files
            .into_iter()
            .enumerate()
            .map(|(index, Object(entry))| file(entry, &format!("files[{index}]")));

        let can_append = !job.stdin_open || request.stdin_upload.is_none();
        require(can_append, "stdin_open", "cannot be combined with `stdin_upload`")?;
        let fields = ["stdin", "stdin_base64", "stdin_upload"].map(String::from);
        let stdin = content(fields, [request.stdin, request.stdin_base64, request.stdin_upload])?;
        Ok(Self { env, files: files.collect::<Result<_, _>>()?, stdin })
    }

    pub(super) fn inline_bytes(&self) -> u64 {
        let contents =
            self.contents().map(|content| if let Content::Inline(bytes) = content { bytes.len() } else { 0 });
        let paths = self
            .files
            .iter()
            .map(|(InputFile::Plain { path, .. } | InputFile::Tar { folder: path }, _)| path.len());
        let env = self.env.iter().map(|(name, value)| name.len() + value.len());
        contents.chain(paths).chain(env).sum::<usize>() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.env.is_empty() && self.contents().next().is_none()
    }

    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.files.iter().map(|(_, content)| content).chain(&self.stdin)
    }
}

pub(super) fn check_env(env: &BTreeMap<String, String>) -> Result<(), Refusal> {
    let is_name = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
    require(env.keys().all(is_name), "env", "a name is empty, or contains `=` or a NUL character")?;
    check_exec_strings(
        "env",
        env.iter().map(|(name, value)| (format!("env.{name}"), format!("{name}={value}"))),
    )
}

pub fn file_mode(field: &str, octal: &str) -> Result<u32, Refusal> {
    let mode = u32::from_str_radix(octal, 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| Refusal::invalid(field, "must be octal, from \"0000\" to \"0777\""))
}

fn file(request: FileRequest, place: &str) -> Result<(InputFile, Content), Refusal> {
    let field = |name: &str| format!("{place}.{name}");
    let path =
        pattern::normalize(&request.path).map_err(|problem| Refusal::invalid(field("path"), problem))?;
    let file = if request.unpack.is_some() {
        require(
            request.mode.is_none(),
            field("mode"),
            "does not apply to an archive, which has its own modes",
        )?;
        InputFile::Tar { folder: path }
    } else {
        require(path != "." && !request.path.ends_with('/'), field("path"), "names a folder, not a file")?;
        InputFile::Plain { path, mode: file_mode(&field("mode"), request.mode.as_deref().unwrap_or("644"))? }
    };
    let fields = ["content", "content_base64", "upload"].map(field);
    let missing = || Refusal::invalid(place, "needs `content`, `content_base64` or `upload`");
    Ok((
        file,
        content(fields, [request.content, request.content_base64, request.upload])?.ok_or_else(missing)?,
    ))
}

/// Reads content that is given as text, as base64 or as an upload's id. At most one of the three may be
/// present.
pub(super) fn content(fields: [String; 3], values: [Option<String>; 3]) -> Result<Option<Content>, Refusal> {
    let mut present = fields.iter().zip(&values).filter(|(_, value)| value.is_some());
    if let (Some((first, _)), Some((second, _))) = (present.next(), present.next()) {
        return Err(Refusal::invalid(second, format!("cannot be combined with `{first}`")));
    }
    let [_, base64_field, upload_field] = fields;
    Ok(match values {
        [Some(text), ..] => Some(Content::Inline(text.into_bytes())),
        [_, Some(mut encoded), _] => {
            // The `base64` command wraps its lines.
            encoded.retain(|character| !character.is_ascii_whitespace());
            let bytes = STANDARD_PAD_INDIFFERENT.decode(encoded);
            Some(Content::Inline(bytes.map_err(|_| Refusal::invalid(base64_field, "is not valid base64"))?))
        }
        [.., Some(id)] => {
            let id = id.parse().map_err(|_| Refusal::invalid(&upload_field, "is not the id of an upload"))?;
            Some(Content::Upload { id, field: upload_field })
        }
        [None, None, None] => None,
    })
}
