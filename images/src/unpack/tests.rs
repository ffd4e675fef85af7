use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use embercell_types::digest::Digest;
use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::{Decompressor, Style, Tree};
use crate::progress::{ImportProgress, Limits};
use crate::rejection::{Cause, Rejection};

/// An entry is `FOLDER/`, `FILE`, `LINK -> TARGET`, `HARD => TARGET` or `DEVICE!`. A file holds its own name.
fn layer(entries: &[impl AsRef<str>]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for entry in entries.iter().map(AsRef::as_ref) {
        let (kind, path, target) = match (entry.split_once(" -> "), entry.split_once(" => ")) {
            (Some((path, target)), _) => (EntryType::Symlink, path, target),
            (_, Some((path, target))) => (EntryType::Link, path, target),
            _ if entry.ends_with('/') => (EntryType::Directory, entry, ""),
            _ if entry.ends_with('!') => (EntryType::Char, entry, ""),
            _ => (EntryType::Regular, entry, ""),
        };
        let records = [("path", path.as_bytes()), ("linkpath", target.as_bytes())];
        append(&mut archive, kind, &records, if kind.is_file() { path } else { "" });
    }
    archive.into_inner().unwrap()
}

fn append(archive: &mut Builder<Vec<u8>>, kind: EntryType, records: &[(&str, &[u8])], content: &str) {
    archive.append_pax_extensions(records.iter().copied()).unwrap();
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_uid(rustix::process::geteuid().as_raw().into());
    header.set_gid(rustix::process::getegid().as_raw().into());
    header.set_size(content.len() as u64);
    header.set_cksum();
    archive.append(&header, content.as_bytes()).unwrap();
}

fn file_with(records: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    append(&mut archive, EntryType::Regular, &[&[("path", &b"file"[..])], records].concat(), "");
    archive.into_inner().unwrap()
}

/// The tree is `jail/root`, beside a folder of the host's called `jail/host`.
struct Jail(TempDir);

impl Jail {
    fn new() -> Self {
        let jail = Self(TempDir::new().unwrap());
        fs::create_dir(jail.path("host")).unwrap();
        fs::write(jail.path("host/a"), "the host's").unwrap();
        jail
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn unpack(&self, layers: &[Vec<u8>], style: Style) -> io::Result<()> {
        let progress = ImportProgress::new(Limits::NONE, Default::default());
        let mut tree = Tree::create(self.path("root"), &progress)?;
        layers.iter().try_for_each(|layer| tree.apply(layer.as_slice(), style))
    }

    /// Returns the metadata that would reveal any change outside the tree.
    fn host(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let describe = |name| {
            let found = self.path(name).metadata().unwrap();
            (found.mode(), found.nlink(), found.len(), found.ctime(), found.ctime_nsec())
        };
        (
            ["host", "host/a"].map(describe),
            self.0
                .path()
                .read_dir()
                .unwrap()
                .filter(|entry| entry.as_ref().unwrap().file_name() != "root")
                .count(),
        )
    }
}

fn list(folder: &Path, prefix: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = format!("{prefix}{}", entry.file_name().display());
        let kind = entry.file_type().unwrap();
        match fs::read_link(entry.path()) {
            Ok(target) => found.push(format!("{name} -> {}", target.display())),
            _ if kind.is_dir() => {
                found.extend([vec![format!("{name}/")], list(&entry.path(), &(name + "/"))].concat())
            }
            _ => found.push(name),
        }
    }
    found.sort();
    found
}

fn tree(layers: &[&[&str]]) -> Vec<String> {
    let jail = Jail::new();
    jail.unpack(&layers.iter().map(|entries| layer(entries)).collect::<Vec<_>>(), Style::Layer).unwrap();
    list(&jail.path("root"), "")
}

#[track_caller]
fn rejection(archive: Vec<u8>) -> Rejection {
    let error = Jail::new().unpack(&[archive], Style::Root).unwrap_err();
    Rejection::inside(&error).unwrap_or_else(|| panic!("blamed on the host: {error}")).clone()
}

#[test]
fn a_whiteout_removes_only_what_lower_layers_made_wherever_it_stands() {
    assert_eq!(tree(&[&["a/b/c", "d", "e"], &[".wh.a", ".wh.d", ".wh.absent"]]), ["e"]);
    assert_eq!(tree(&[&["a/old"], &["a/new", ".wh.a"]]), ["a/", "a/new"]);
    let opaque = ["a/sub/first", "a/.wh..wh..opq", "a/last"];
    assert_eq!(tree(&[&["a/old", "a/sub/old"], &opaque]), ["a/", "a/last", "a/sub/", "a/sub/first"]);
}

#[test]
fn in_a_root_tarball_a_whiteouts_name_is_just_a_name() {
    let jail = Jail::new();
    jail.unpack(&[layer(&["a", ".wh.a"])], Style::Root).unwrap();
    assert_eq!(list(&jail.path("root"), ""), [".wh.a", "a"]);
}

#[test]
fn an_entry_replaces_one_of_another_kind_and_writes_through_no_link() {
    assert_eq!(tree(&[&["a/b", "c", "d -> c", "e -> a"], &["a", "c/", "d", "e/"]]), ["a", "c/", "d", "e/"]);
    let jail = Jail::new();
    jail.unpack(&[layer(&["./a", "b => a"]), layer(&["/a"])], Style::Layer).unwrap();
    assert_eq!(["root/a", "root/b"].map(|name| fs::read_to_string(jail.path(name)).unwrap()), ["/a", "./a"]);
}

#[test]
fn a_link_on_the_way_resolves_as_if_the_tree_were_the_root() {
    let links = ["usr/lib/", "lib -> usr/lib", "usr/top -> /", "usr/up -> ../../../usr"];
    let found = tree(&[&links, &["lib/a", "usr/top/b", "usr/up/c"]]);
    assert!(["usr/lib/a", "b", "usr/c"].iter().all(|name| found.contains(&(*name).to_owned())), "{found:?}");
}

#[test]
fn devices_are_left_out_with_their_hard_links() {
    assert_eq!(tree(&[&["null!", "same => null!", "file"]]), ["file"]);
}

#[test]
fn an_attribute_is_kept_exactly_unless_it_would_steer_the_hosts_kernel() {
    let jail = Jail::new();
    let mut buffer = [0; 100];
    let records = [("SCHILY.xattr.user.a", &b"x\n\0="[..]), ("SCHILY.xattr.trusted.overlay.redirect", b"/")];
    jail.unpack(&[file_with(&records)], Style::Layer).unwrap();
    let mut get = |name| {
        rustix::fs::getxattr(jail.path("root/file"), name, &mut buffer).map(|size| buffer[..size].to_vec())
    };
    assert_eq!((get("user.a").unwrap(), get("trusted.overlay.redirect").ok()), (b"x\n\0=".to_vec(), None));
}

#[test]
fn what_cannot_be_unpacked_is_blamed_on_the_image() {
    let whole = layer(&["a"]);
    for (archive, cause, words) in [
        (layer(&["../a"]), Cause::Malformed, "out of the root"),
        (layer(&["a => ../host/a"]), Cause::Malformed, "out of the root"),
        (layer(&["a => absent"]), Cause::Malformed, "hard link"),
        (layer(&["a/", "b => a"]), Cause::Malformed, "hard link"),
        (layer(&["a -> a", "a/b"]), Cause::Malformed, "loop"),
        (layer(&["a", "a/b"]), Cause::Malformed, "no folder"),
        (layer(&[". -> /"]), Cause::Malformed, "root must be a folder"),
        (layer(&["a\0b"]), Cause::Malformed, "NUL"),
        (layer(&["a".repeat(256)]), Cause::TooLarge, "255 bytes"),
        (layer(&["a/".repeat(300)]), Cause::TooLarge, "256 parts"),
        (layer(&["a".repeat(2 << 20)]), Cause::TooLarge, "1 MiB"),
        (file_with(&[("uid", b"4294967295")]), Cause::Malformed, "owner"),
        (file_with(&[("GNU.sparse.major", b"1")]), Cause::Malformed, "sparse"),
        (file_with(&[("size", b"99999")]), Cause::Truncated, "truncated"),
        (whole[..whole.len() - 1024].to_vec(), Cause::Truncated, "truncated"),
        (vec![b'x'; 512], Cause::Malformed, "no tar archive"),
    ] {
        let found = rejection(archive);
        assert!(found.cause == cause && found.message.contains(words), "{words}: {found:?}");
    }
}

fn expand(bytes: &[u8]) -> Result<Digest, Option<Cause>> {
    let mut file = tempfile::tempfile().unwrap();
    let progress = ImportProgress::new(Limits::NONE, Default::default());
    file.write_all(bytes).and_then(|()| File::rewind(&mut file)).unwrap();
    Decompressor::open(file, &progress)
        .and_then(Decompressor::finish)
        .map_err(|error| Rejection::cause_of(&error))
}

#[test]
fn a_compressed_stream_is_read_to_its_last_member_and_must_be_whole() {
    let gzip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()).unwrap()
    };
    let zstd = |text: &str| compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
    for stream in
        [[gzip("one"), gzip(""), gzip("two")].concat(), [zstd("one"), skippable, zstd("two")].concat()]
    {
        assert_eq!(expand(&stream), Ok(Digest::of("onetwo")));
        assert_eq!(expand(&stream[..stream.len() - 6]), Err(Some(Cause::Truncated)));
    }
    for mut stream in [gzip("one"), zstd("one")] {
        *stream.last_mut().unwrap() ^= 1;
        assert_eq!(expand(&stream), Err(Some(Cause::Malformed)));
    }
    assert_eq!(expand(b"\xfd7zXZ\0"), Err(Some(Cause::Malformed)));
}

/// The window is what a decoder keeps in memory.
#[test]
fn a_zstd_frame_cannot_ask_for_a_huge_window() {
    let with_window = |log: u8| vec![0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 1, 0, 0];
    assert_eq!(expand(&with_window(23)), Ok(Digest::of("")));
    for stream in [with_window(31), [with_window(23), with_window(31)].concat()] {
        assert_eq!(expand(&stream), Err(Some(Cause::Malformed)));
    }
}

fn hostile_entry() -> impl Strategy<Value = String> {
    let path = || "(a|b|\\.\\.)(/(a|b|host|\\.\\.|\\.wh\\.a|\\.wh\\.\\.wh\\.\\.opq|\\.wh\\.\\.\\.)){0,2}";
    let target = || prop_oneof!["HOST|HOST/a|\\.\\./host|\\.\\./host/a|\\.\\./\\.\\./host|\\.\\.|/", path()];
    prop_oneof![
        ("[ab]", target()).prop_map(|(path, target)| format!("{path} -> {target}")),
        (path(), " -> | => ", target()).prop_map(|(path, arrow, target)| path + &arrow + &target),
        (path(), "/?").prop_map(|(path, end)| path + &end),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn no_layers_change_anything_outside_the_root(layers in prop::collection::vec(prop::collection::vec(hostile_entry(), 1..4), 1..4)) {
        let jail = Jail::new();
        let before = jail.host();
        let host = jail.path("host").display().to_string();
        let aimed = |entries: &Vec<String>| layer(&entries.iter().map(|entry| entry.replace("HOST", &host)).collect::<Vec<_>>());
        if let Err(error) = jail.unpack(&layers.iter().map(aimed).collect::<Vec<_>>(), Style::Layer) {
            prop_assert!(Rejection::inside(&error).is_some(), "blamed on the host: {error}");
        }
        prop_assert_eq!(jail.host(), before);
    }

    #[test]
    fn a_damaged_archive_is_unpacked_or_rejected(changes in prop::collection::vec((0..4608usize, any::<u8>()), 1..4)) {
        let mut archive = layer(&["folder/", "folder/file", "link -> folder"]);
        changes.into_iter().for_each(|(place, byte)| archive[place] = byte);
        if let Err(error) = Jail::new().unpack(&[archive], Style::Layer) {
            prop_assert!(Rejection::inside(&error).is_some(), "blamed on the host: {error}");
        }
    }
}
