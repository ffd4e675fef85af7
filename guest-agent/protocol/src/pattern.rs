//! Artifact patterns. The guest selects files with them, and the host checks with the same code that
//! it received nothing else.

use crate::wildcard::Wildcard;

const MAX_PATH_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum InvalidPath {
    #[error("is empty")]
    Empty,
    #[error("is longer than {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error("contains a NUL character")]
    Nul,
    #[error("contains `..`; use an absolute path")]
    Parent,
    #[error("is not a valid pattern: {0}")]
    Syntax(&'static str),
}

/// The one spelling of a guest path: no `.`, doubled or trailing slashes. The working folder is `.`.
pub fn normalize(path: &str) -> Result<String, InvalidPath> {
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    match path {
        "" => Err(InvalidPath::Empty),
        _ if path.len() > MAX_PATH_BYTES => Err(InvalidPath::TooLong),
        _ if path.contains('\0') => Err(InvalidPath::Nul),
        _ if parts.contains(&"..") => Err(InvalidPath::Parent),
        _ if path.starts_with('/') => Ok(format!("/{}", parts.join("/"))),
        _ if parts.is_empty() => Ok(".".to_owned()),
        _ => Ok(parts.join("/")),
    }
}

/// A glob that selects the files it matches, and everything under the folders it matches.
#[derive(Debug, Clone)]
pub struct Pattern {
    text: String,
    /// One for each part between slashes. `None` is `**`.
    parts: Vec<Option<Wildcard>>,
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, InvalidPath> {
        let text = normalize(text)?;
        let parts = names(&text).map(|part| (part != "**").then(|| Wildcard::parse(part)).transpose());
        Ok(Self { parts: parts.collect::<Result<_, _>>().map_err(InvalidPath::Syntax)?, text })
    }

    /// The longest leading path that has no wildcard.
    pub fn root(&self) -> &str {
        let text = self.text.as_str();
        let Some(wildcard) = text.find(['*', '?', '[']) else { return text };
        match text[..wildcard].rfind('/') {
            None => ".",
            Some(0) => "/",
            Some(slash) => &text[..slash],
        }
    }

    pub fn selects(&self, path: &str) -> bool {
        // A relative pattern never leaves the working folder.
        path.starts_with('/') == self.text.starts_with('/') && self.progress(path).last() == Some(&true)
    }

    /// Whether anything under `folder` can be selected, so that a search need not enter the others.
    pub fn reaches_into(&self, folder: &str) -> bool {
        self.progress(folder).contains(&true)
    }

    /// Element `n` says whether the pattern's first `n` parts can match `path`. Once all parts match a folder, they
    /// match everything below it.
    fn progress(&self, path: &str) -> Vec<bool> {
        let count = self.parts.len();
        let skip_empty_runs = |mut reached: Vec<bool>| {
            (0..count).for_each(|index| reached[index + 1] |= reached[index] && self.parts[index].is_none());
            reached
        };
        let start = skip_empty_runs((0..=count).map(|index| index == 0).collect());
        names(path).fold(start, |reached, name| {
            let mut next = vec![false; count + 1];
            next[count] = reached[count];
            for (index, part) in self.parts.iter().enumerate().filter(|(index, _)| reached[*index]) {
                match part {
                    None => next[index] = true,
                    Some(wildcard) => next[index + 1] |= wildcard.matches(name),
                }
            }
            skip_empty_runs(next)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_matches_and_the_contents_of_matching_folders() {
        for (pattern, path, selected) in [
            ("out/**", "out/a/b.txt", true),
            ("./out/", "out/.hidden", true),
            ("out", "outer/a", false),
            ("*.txt", "a.txt", true),
            ("*.txt", "sub/a.txt", false),
            ("**/*.txt", "a.txt", true),
            ("**/*.txt", "sub/a.txt", true),
            (".", "sub/a", true),
            ("**", "/etc/passwd", false),
            ("/tmp/*.log", "/tmp/a.log", true),
            ("/tmp/*.log", "tmp/a.log", false),
        ] {
            assert_eq!(Pattern::parse(pattern).unwrap().selects(path), selected, "{pattern} on {path}");
        }
    }

    #[test]
    fn a_search_starts_at_the_literal_root_and_skips_hopeless_folders() {
        for (pattern, root) in [("out/**", "out"), ("*.txt", "."), ("/*", "/"), ("a/b.txt", "a/b.txt")] {
            assert_eq!(Pattern::parse(pattern).unwrap().root(), root);
        }
        let pattern = Pattern::parse("build*/**/*.o").unwrap();
        assert!(pattern.reaches_into("build-1") && pattern.reaches_into("build-1/deep/down"));
        assert!(!pattern.reaches_into("src"));
    }

    #[test]
    fn paths_that_climb_or_hide_bytes_are_refused() {
        for path in ["", "../a", "a/../../b", "a\0b", &"a".repeat(5000)] {
            assert!(normalize(path).is_err(), "{path:?}");
        }
        assert_eq!(normalize("//a/./b//").unwrap(), "/a/b");
    }
}
