//! A tar, perhaps compressed, imported as an image archive or else as a root.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::io;

use embercell_images::archive::Archive;
use embercell_images::gauge::{Gauge, Limits};
use embercell_images::{Depot, Image, ImageConfig, import};

/// A fuzzer would not get past a header's checksum.
fn with_checksums(data: &[u8]) -> Vec<u8> {
    let mut tar = data.to_vec();
    for block in tar.chunks_exact_mut(512).filter(|block| &block[257..262] == b"ustar") {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

fn bring(file: File, depot: &Depot) -> io::Result<Image> {
    let gauge = Gauge::new(Limits { bytes: 4 << 20, files: 200, ..Limits::NONE }, Default::default());
    match Archive::in_file(&file, depot, &gauge)? {
        Some(archive) => import::layers(depot, &archive.find(None)?.image, &archive, &|_| false, &gauge),
        None => import::root_tarball(depot, file, ImageConfig::default(), import::Maker::Build, &gauge),
    }
}

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let (archive, depot) = (folder.path().join("archive"), folder.path().join("depot"));
    fs::write(&archive, with_checksums(data)).unwrap();
    let is_imported = bring(File::open(archive).unwrap(), &Depot::new(depot.clone())).is_ok();

    let count = |path| fs::read_dir(depot.join(path)).map_or(0, Iterator::count);
    assert_eq!([count(".."), count("staging"), count("roots")], [2, 0, is_imported.into()]);
    assert!(count(".") <= 4);
}
