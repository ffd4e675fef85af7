//! An artifact pattern, and a path to match it against.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

use embercell_fuzz::parts;
use embercell_protocol::pattern::{Pattern, normalize};

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let texts: Vec<_> = parts(data).into_iter().map(String::from_utf8_lossy).collect();
    let [pattern, path] = texts.as_slice() else { return };
    let (Ok(pattern), Ok(path)) = (Pattern::parse(pattern), normalize(path)) else { return };
    assert_eq!(normalize(&path).unwrap(), path);
    assert!(path.split('/').all(|part| part != ".."));
    // The guest's walk must come by whatever the host would accept.
    if let Some((folder, _)) = path.rsplit_once('/').filter(|(folder, _)| !folder.is_empty()) {
        assert!(!pattern.selects(&path) || pattern.selects(folder) || pattern.reaches_into(folder));
    }
}
