//! Describes each file under a folder on a line of its own. Linked statically, it is also a whole image.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;

/// A sandbox has these of its own.
const SKIPPED: [&str; 7] = ["dev", "proc", "sys", "tmp", "etc/hostname", "etc/hosts", "etc/resolv.conf"];
/// Their times change as those are put in.
const TOUCHED: [&str; 2] = ["", "etc"];

fn xattrs(path: &Path) -> Vec<String> {
    let (mut names, mut value) = ([0; 1024], [0; 1024]);
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or(0);
    let names = names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let mut describe = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        format!("{}={}", name.escape_ascii(), value[..length].escape_ascii())
    };
    let mut all: Vec<_> = names.map(&mut describe).collect();
    all.sort();
    all
}

fn main() {
    let root = std::env::args().nth(1).unwrap();
    let (mut output, mut first_names) = (BufWriter::new(std::io::stdout().lock()), BTreeMap::new());
    let is_kept = |path: &Path| !SKIPPED.iter().any(|name| path == Path::new(&root).join(name));
    for entry in WalkDir::new(&root).sort_by_file_name().into_iter().filter_entry(|one| is_kept(one.path())) {
        let path = entry.unwrap().into_path();
        let (name, found) = (path.strip_prefix(&root).unwrap(), path.symlink_metadata().unwrap());
        let content = if found.is_file() {
            let mut hasher = DefaultHasher::new();
            hasher.write(&fs::read(&path).unwrap());
            let first = first_names.entry((found.dev(), found.ino())).or_insert_with(|| name.to_owned());
            format!("{:x} {} of {first:?}", hasher.finish(), found.nlink())
        } else {
            format!("{:?}", fs::read_link(&path).ok())
        };
        let time = (!TOUCHED.iter().any(|touched| name == Path::new(touched))).then(|| found.mtime());
        let (mode, uid, gid) = (found.mode(), found.uid(), found.gid());
        writeln!(output, "{name:?} {mode:o} {uid}:{gid} {time:?} {content}\t{:?}", xattrs(&path)).unwrap();
    }
    output.flush().unwrap();
}
