use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::pack::BUFFERED_BYTES;
use crate::{check, pack, unpack};

/// Changes the folder once the first bytes have been written.
struct ChangesFolder<'a, F>(&'a mut Vec<u8>, Option<F>);

impl<F: FnOnce()> Write for ChangesFolder<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.take().into_iter().for_each(|change| change());
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The folder has `log` and `z`. The change comes when the header of `log` is written.
fn packed_despite(log_bytes: u64, change: impl FnOnce(&Path)) -> (io::Result<()>, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    let mut archive = Vec::new();
    fs::write(folder.path().join("log"), vec![1; log_bytes as usize]).unwrap();
    fs::write(folder.path().join("z"), "last").unwrap();
    let outcome =
        pack(folder.path(), ChangesFolder(&mut archive, Some(|| change(folder.path()))), |_| {}).map(drop);
    (outcome, archive)
}

fn sizes(archive: &[u8]) -> [Option<u64>; 2] {
    let folder = tempfile::tempdir().unwrap();
    unpack(archive, folder.path()).unwrap();
    ["log", "z"].map(|name| folder.path().join(name).metadata().ok().map(|file| file.len()))
}

fn append(folder: &Path) {
    File::options().append(true).open(folder.join("log")).unwrap().write_all(&[2; 700]).unwrap();
}

fn truncate(folder: &Path) {
    fs::write(folder.join("log"), "").unwrap();
}

#[test]
fn a_file_that_grows_or_vanishes_leaves_the_archive_whole() {
    for length in [1000, BUFFERED_BYTES + 1] {
        assert_eq!(sizes(&packed_despite(length, append).1), [Some(length), Some(4)]);
        let vanish = |folder: &Path| fs::remove_file(folder.join("z")).unwrap();
        assert_eq!(sizes(&packed_despite(length, vanish).1), [Some(length), None]);
    }
}

#[test]
fn a_file_that_shrinks_is_packed_as_it_was_or_breaks_the_archive_off() {
    assert_eq!(sizes(&packed_despite(1000, truncate).1), [Some(1000), Some(4)]);
    let (outcome, archive) = packed_despite(BUFFERED_BYTES + 1, truncate);
    assert!(outcome.unwrap_err().to_string().ends_with("log\": it shrank while it was read"));
    assert!(check(archive.as_slice()).is_err());
}

#[test]
fn an_archive_that_is_cut_anywhere_before_its_end_marker_is_refused() {
    let archive = packed_despite(1000, |_| {}).1;
    for length in (0..archive.len()).step_by(256) {
        assert_eq!(check(&archive[..length]).is_ok(), length >= archive.len() - 512, "{length}");
    }
}

#[test]
fn names_link_targets_and_holes_survive_and_special_files_are_reported() {
    let [source, target] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let long = [b"\xff\n\\".as_slice(), &[b'x'; 200]].concat();
    let names = [b"a\xff".as_slice(), b" b\n", &long].map(OsStr::from_bytes);
    let targets = ["a/./b//".to_owned(), "./".repeat(80) + "c"];
    names.iter().for_each(|name| fs::write(source.path().join(name), "").unwrap());
    for (index, text) in targets.iter().enumerate() {
        std::os::unix::fs::symlink(text, source.path().join(index.to_string())).unwrap();
    }
    File::create(source.path().join("sparse")).unwrap().set_len(1 << 30).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(source.path().join("socket")).unwrap();

    let mut special = Vec::new();
    let archive = pack(source.path(), Vec::new(), |path| special.push(path.to_owned())).unwrap();
    assert!(archive.len() < 1 << 20 && special == [source.path().join("socket")]);
    unpack(archive.as_slice(), target.path()).unwrap();
    assert!(names.iter().all(|name| target.path().join(name).exists()));
    for (index, text) in targets.iter().enumerate() {
        assert_eq!(fs::read_link(target.path().join(index.to_string())).unwrap().as_os_str(), text.as_str());
    }
    assert_eq!(target.path().join("sparse").metadata().unwrap().len(), 1 << 30);
}

#[test]
fn a_name_that_would_be_misread_is_refused() {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_pax_extensions([("path", "é\nb".as_bytes())]).unwrap();
    let mut header = tar::Header::new_ustar();
    header.set_size(0);
    archive.append_data(&mut header, "?\nb", io::empty()).unwrap();
    assert!(check(archive.into_inner().unwrap().as_slice()).unwrap_err().to_string().contains("GNU format"));
}

#[test]
fn a_sparse_file_in_the_pax_format_is_refused() {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_pax_extensions([("GNU.sparse.name", b"a".as_slice())]).unwrap();
    let mut header = tar::Header::new_ustar();
    header.set_size(0);
    archive.append_data(&mut header, "GNUSparseFile.1/a", io::empty()).unwrap();
    assert!(check(archive.into_inner().unwrap().as_slice()).unwrap_err().to_string().contains("sparse file"));
}

#[test]
fn a_file_that_was_cut_while_it_was_read_is_an_error() {
    let mut file = tempfile::tempfile().unwrap();
    file.set_len(3).unwrap();
    io::copy(&mut file, &mut io::sink()).unwrap();
    assert!(crate::check_not_shrunk(&file, 3).is_ok() && crate::check_not_shrunk(&file, 4).is_err());
}
