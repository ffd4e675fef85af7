//! The records in which a guest sends artifacts.
#![cfg_attr(fuzzing, no_main)]
#![allow(clippy::unwrap_used)]

use embercell_fuzz::block_on;
use embercell_protocol::files::Selection;
use embercell_runtime::guest::Collection;

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let selection =
        Selection { patterns: vec!["out".into(), "/log/*.t".into()], max_files: 3, max_bytes: 40 };
    let mut collection = Collection::new(folder.path().to_owned(), selection);
    let (first, second) = data.split_at(data.len() / 2);
    let _ = block_on(async {
        collection.receive(first).await.map_err(drop)?;
        collection.receive(second).await.map_err(drop)
    });
    collection.mark_incomplete();

    let Collection { artifacts, omitted, .. } = collection;
    assert!(artifacts.len() <= 3 && omitted.len() <= 7);
    assert!(artifacts.iter().map(|artifact| artifact.size_bytes).sum::<u64>() <= 40);
    assert_eq!(folder.path().read_dir().unwrap().count(), artifacts.len());
    for (number, artifact) in artifacts.iter().enumerate() {
        let path = std::path::Path::new(&artifact.path);
        assert!(
            (path.starts_with("out") || path.starts_with("/log")) && path.iter().all(|part| part != "..")
        );
        assert_eq!(
            embercell_images::file_hash::of_file(&folder.path().join(number.to_string())).unwrap(),
            artifact.sha256
        );
    }
}
