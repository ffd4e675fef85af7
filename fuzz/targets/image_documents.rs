//! A registry's indexes, manifests, configs and signatures.
//!
//! In each part, `@` stands for the digest and size of the one before. The last is the image, or its signatures.
#![cfg_attr(fuzzing, no_main)]

use std::io::{self, Write};

use embercell_fuzz::parts;
use embercell_images::rejection::Cause;
use embercell_images::signature::{self, Repository};
use embercell_images::source::{self, Kind, Source};
use embercell_types::digest::Digest;

struct Registry(Vec<Vec<u8>>);

impl Source for Registry {
    fn fetch(&self, _: Kind, digest: &Digest, sink: &mut dyn Write) -> io::Result<()> {
        let found = self.0.iter().find(|document| Digest::of(document) == *digest);
        sink.write_all(found.ok_or_else(|| Cause::NotFound.because("no such part"))?)
    }
}

impl Repository for Registry {
    fn tagged(&self, _: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.last().cloned())
    }

    fn referrers(&self, _: &Digest) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

embercell_fuzz::target!(check);

fn check(data: &[u8]) {
    let (mut registry, mut previous) = (Registry(Vec::new()), String::new());
    for part in parts(data).into_iter().take(8) {
        let document = Vec::from_iter(part.split(|byte| *byte == b'@')).join(previous.as_bytes());
        previous = format!(r#""digest": "{}", "size": {}"#, Digest::of(&document), document.len());
        registry.0.push(document);
    }
    for image in registry.0.iter().flat_map(|document| source::pin(&registry, document.clone(), None)) {
        assert!(registry.0.iter().any(|document| Digest::of(document) == image.digest));
        assert!(signature::verify(&registry, &image, &[]).is_err());
    }
}
