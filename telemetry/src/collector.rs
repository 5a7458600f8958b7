//! Makes the OTLP client for a collector.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use hyper_rustls::{ConfigBuilderExt, HttpsConnectorBuilder};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use opentelemetry_otlp::{Protocol, RetryPolicy, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::settings::Settings;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// It connects at the first export, and never repeats one: an exit would wait for that. Call it inside a runtime.
pub fn exporter(settings: &Settings) -> Result<SpanExporter> {
    let Settings { endpoint, timeout, .. } = settings.clone();
    let secure = endpoint.get(..6).is_some_and(|scheme| scheme.eq_ignore_ascii_case("https:"));
    if settings.grpc {
        let builder = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc);
        let builder = builder.with_endpoint(endpoint).with_timeout(timeout).with_retry_policy(RetryPolicy::disabled());
        return Ok(if secure { builder.with_tls_config(grpc_tls(settings)?) } else { builder }.build()?);
    }
    let builder = SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
    let builder = builder.with_endpoint(endpoint).with_timeout(timeout).with_retry_policy(RetryPolicy::disabled());
    if !secure {
        return Ok(builder.with_http_client(HyperClient::with_default_connector(timeout, None)).build()?);
    }
    let connector = HttpsConnectorBuilder::new().with_tls_config(http_tls(settings)?).https_only().enable_http1();
    Ok(builder.with_http_client(HyperClient::new(connector.build(), timeout, None)).build()?)
}

fn grpc_tls(settings: &Settings) -> Result<ClientTlsConfig> {
    let tls = match &settings.ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(ca)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    Ok(match &settings.identity {
        Some((certificate, key)) => tls.identity(Identity::from_pem(read(certificate)?, read(key)?)),
        None => tls,
    })
}

fn http_tls(settings: &Settings) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match &settings.ca {
        Some(ca) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(ca)?);
            builder.with_root_certificates(roots)
        }
        None => builder.with_native_roots()?,
    };
    let Some((certificate, file)) = &settings.identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(&read(file)?).map_err(|_| format!("{} holds no key", file.display()))?;
    Ok(builder.with_client_auth_cert(certificates(certificate)?, key)?)
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(&read(file)?).flatten().collect();
    if found.is_empty() { Err(format!("{} holds no certificate", file.display()).into()) } else { Ok(found) }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let text = std::fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
