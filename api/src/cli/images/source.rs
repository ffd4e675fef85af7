//! Tells a path from a reference by its spelling, so that a stray file cannot stand in for a registry's image.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use embercell_types::reference::Reference;

/// As skopeo spells them.
const PATH_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];
const ARCHIVE_ENDINGS: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

#[derive(Debug, PartialEq)]
pub enum Source {
    Registry(Reference),
    Path { path: PathBuf, tag: Option<String> },
}

impl Source {
    pub fn parse(text: &str) -> Result<Self> {
        let prefixed = PATH_PREFIXES.into_iter().find_map(|prefix| text.strip_prefix(prefix));
        let rest = prefixed.unwrap_or(text);
        let (path, tag) = match rest.split_once(':').filter(|_| !Path::new(rest).exists()) {
            Some((path, tag)) => (path, Some(tag.to_owned())),
            None => (rest, None),
        };
        if path == "-" {
            return Ok(Self::Path { path: "/dev/stdin".into(), tag });
        }
        if prefixed.is_some()
            || path.starts_with(['/', '.'])
            || ARCHIVE_ENDINGS.iter().any(|end| path.ends_with(end))
        {
            Path::new(path).metadata().with_context(|| format!("cannot read {path}"))?;
            return Ok(Self::Path { path: path.into(), tag });
        }
        let is_here = Path::new(path).is_file() || Path::new(path).join("index.json").exists();
        ensure!(!is_here, "{text} could be a path or a reference; write ./{text} or docker://{text}");
        let reference = text.strip_prefix("docker://").unwrap_or(text).parse();
        reference.map(Self::Registry).map_err(|problem| {
            anyhow!("{text:?} is neither a path, such as ./app.tar, nor a reference: {problem}")
        })
    }
}
