//! Makes the sandbox trust the authority that the gateway signs with.

use std::fs;

use anyhow::{Context, Result};
use embercell_protocol::network::{AUTHORITY_FILE, BUNDLE_FILE};

use crate::etc::{is_image_file, replace};

/// Where Debian and Alpine, Red Hat, SUSE, and LibreSSL keep their roots.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn add(certificate: &str) -> Result<()> {
    let present: Vec<&str> = SYSTEM_BUNDLES.into_iter().filter(|path| is_image_file(path)).collect();
    let mut bundle =
        present.first().map_or(Ok(Vec::new()), fs::read).context("cannot read the image's roots")?;
    if !bundle.ends_with(certificate.as_bytes()) {
        bundle.extend(["\n", certificate].concat().bytes());
    }
    replace(AUTHORITY_FILE, certificate).with_context(|| format!("cannot write {AUTHORITY_FILE}"))?;
    // The system's bundles get it too, for programs that read no variable, or are run without them.
    for path in [BUNDLE_FILE].into_iter().chain(present) {
        replace(path, &bundle).with_context(|| format!("cannot write {path}"))?;
    }
    Ok(())
}
