//! Opens one session with PostgreSQL: its TLS, and its settings.

use std::io;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_policy::config::{DatabaseTls, DatabaseUrl};
use embercell_sys::error::IoContext;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection};

use crate::error::Result;

/// As statements, because PgBouncer refuses a start-up packet with settings that it does not know.
const SETTINGS: &str = concat!(
    // A node that is cut off must not keep its locks.
    "SET idle_in_transaction_session_timeout = '5s';",
    // A plan that was made for an empty queue is kept when the queue is long.
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;",
    "SET jit = off; SET client_min_messages = warning",
);

pub fn connect_options(url: &DatabaseUrl) -> Result<PgConnectOptions> {
    let options: PgConnectOptions = url.reveal().parse()?;
    let host = options.get_socket().and_then(|folder| folder.to_str()).unwrap_or(options.get_host());
    let (mode, roots) = match url.tls(host) {
        DatabaseTls::Off => (PgSslMode::Disable, Vec::new()),
        DatabaseTls::IfOffered => (PgSslMode::Prefer, Vec::new()),
        DatabaseTls::Unverified => (PgSslMode::Require, Vec::new()),
        DatabaseTls::VerifyAuthority(file) => (PgSslMode::VerifyCa, roots_in(&file)?),
        DatabaseTls::VerifyName(Some(file)) => (PgSslMode::VerifyFull, roots_in(&file)?),
        DatabaseTls::VerifyName(None) => (PgSslMode::VerifyFull, system_roots()),
    };
    let options = options.ssl_mode(mode).ssl_root_cert_from_pem(as_pem(&roots));
    // sqlx's default for the digits is another setting that PgBouncer refuses.
    Ok(options.application_name("embercell").extra_float_digits(None).disable_statement_logging())
}

pub async fn connect(options: &PgConnectOptions) -> sqlx::Result<PgConnection> {
    let mut connection = options.connect().await?;
    sqlx::Executor::execute(&mut connection, sqlx::raw_sql(SETTINGS)).await?;
    Ok(connection)
}

fn roots_in(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let text = std::fs::read_to_string(file).at("read sslrootcert", file)?;
    let roots = CertificateDer::pem_slice_iter(text.trim_start_matches('\u{feff}').as_bytes());
    match roots.collect::<Result<Vec<_>, _>>() {
        Ok(roots) if !roots.is_empty() => Ok(roots),
        _ => Err(io::Error::other(format!(
            "sslrootcert: {} is not a PEM file of certificates",
            file.display()
        ))),
    }
}

/// Leaves out unusable certificates, because one would make sqlx refuse them all.
fn system_roots() -> Vec<CertificateDer<'static>> {
    let found = rustls_native_certs::load_native_certs().certs.into_iter();
    found.filter(|root| RootCertStore::empty().add(root.clone()).is_ok()).collect()
}

fn as_pem(roots: &[CertificateDer]) -> Vec<u8> {
    let block =
        |root| format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(root));
    roots.iter().map(block).collect::<String>().into_bytes()
}
