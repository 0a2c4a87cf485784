//! Certificates: the listener's own, and the authorities that it trusts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, RootCertStore, ServerConfig, WantsVerifier, WantsVersions,
};
use serde::Deserialize;
use toml::Spanned;

use super::problem::Problem;
use super::source::Source;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    cert: Spanned<PathBuf>,
    key: Spanned<PathBuf>,
}

pub fn server(section: &Section, source: &Source) -> Result<Arc<ServerConfig>, Problem> {
    let chain = certificates(&section.cert, source)?;
    let path = source.resolve(section.key.get_ref());
    let key = PrivateKeyDer::from_pem_file(&path)
        .map_err(|error| unreadable(&section.key, "an unencrypted private key", &path, error, source))?;
    let config =
        with_defaults(ServerConfig::builder_with_provider).with_no_client_auth().with_single_cert(chain, key);
    let mut config = config.map_err(|error| {
        source.at(
            &section.key,
            format!("the key does not fit the certificate: {error}"),
            "put the key's own certificate first in `cert`",
        )
    })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config))
}

/// Trusts the authorities in `ca_file`, or else the system's if `needed`.
pub fn client(
    ca_file: Option<&Spanned<PathBuf>>,
    needed: bool,
    source: &Source,
) -> Result<ClientConfig, Problem> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(file) => certificates(file, source)?,
        None if needed => rustls_native_certs::load_native_certs().certs,
        None => Vec::new(),
    });
    Ok(with_defaults(ClientConfig::builder_with_provider).with_root_certificates(roots).with_no_client_auth())
}

fn with_defaults<S: ConfigSide>(
    builder: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the default provider has the default versions")
}

fn certificates(file: &Spanned<PathBuf>, source: &Source) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let path = source.resolve(file.get_ref());
    let all = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let some =
        all.and_then(
            |all| if all.is_empty() { Err(rustls::pki_types::pem::Error::NoItemsFound) } else { Ok(all) },
        );
    some.map_err(|error| unreadable(file, "certificates", &path, error, source))
}

fn unreadable(
    place: &Spanned<PathBuf>,
    what: &str,
    path: &Path,
    error: rustls::pki_types::pem::Error,
    source: &Source,
) -> Problem {
    // Other errors may quote a line of the key.
    let cause = if let rustls::pki_types::pem::Error::Io(error) = error {
        error.to_string()
    } else {
        "there is none in PEM form".into()
    };
    source.at(
        place,
        format!("cannot read {what} from {}: {cause}", path.display()),
        "name a readable PEM file, relative to this file",
    )
}
