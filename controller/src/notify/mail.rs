//! Hands a message to an SMTP server.

use leasehand_model::notify::SendError;
use leasehand_model::{EmailReceiver, MailTls};
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Mailbox, Message};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::transport::smtp::{Error, SMTP_PORT, SUBMISSION_PORT, SUBMISSIONS_PORT};
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};

use crate::outbound::with_causes;

/// The replies with which a server may refuse one message, for its size or as spam.
const REJECTIONS: [u16; 3] = [550, 552, 554];

/// Refuses an address that cannot be read.
pub fn check(email: &EmailReceiver) -> Result<(), SendError> {
    [&email.from].into_iter().chain(&email.to).try_for_each(|address| mailbox(address).map(drop))
}

/// Only the subject has users' text among the headers. That has no line break, and the library encodes it.
pub fn write(email: &EmailReceiver, id: &str, subject: String, text: String) -> Result<Message, SendError> {
    let from = mailbox(&email.from)?;
    let mut builder = Message::builder()
        .message_id(Some(format!("<{id}@{}>", from.email.domain())))
        .from(from)
        .subject(subject)
        // This keeps out-of-office replies away.
        .raw_header(HeaderValue::new(HeaderName::new_from_ascii_str("Auto-Submitted"), "auto-generated".into()))
        .header(ContentType::TEXT_PLAIN);
    for address in &email.to {
        builder = builder.to(mailbox(address)?);
    }
    builder.body(text).map_err(SendError::failed)
}

pub async fn send(email: &EmailReceiver, ca: &str, password: &str, message: Message) -> Result<String, SendError> {
    let (tls, usual_port) = match email.tls {
        MailTls::None => (Tls::None, SMTP_PORT),
        MailTls::Implicit => (Tls::Wrapper(tls_parameters(email, ca).await?), SUBMISSIONS_PORT),
        _ => (Tls::Required(tls_parameters(email, ca).await?), SUBMISSION_PORT),
    };
    let port = email.port.and_then(|port| port.try_into().ok()).unwrap_or(usual_port);
    // One recipient who has left must not keep the mail from the others.
    let mut transport = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(&email.server)
        .port(port)
        .tls(tls)
        .allow_partial_recipients(true);
    if !email.user.is_empty() {
        transport = transport.credentials(Credentials::new(email.user.clone(), password.to_owned()));
    }
    let response = transport.build::<Tokio1Executor>().send(message).await.map_err(send_error)?;
    Ok(format!("{} {}", response.code(), response.first_line().unwrap_or_default()))
}

/// This may read the system's certificates from disk.
async fn tls_parameters(email: &EmailReceiver, ca: &str) -> Result<TlsParameters, SendError> {
    let mut builder = TlsParameters::builder(email.server.clone());
    if !ca.is_empty() {
        let certificates = Certificate::from_pem(ca.as_bytes()).map_err(send_error)?;
        builder = builder.certificate_store(CertificateStore::None).add_root_certificate(certificates);
    }
    tokio::task::spawn_blocking(|| builder.build_rustls()).await.map_err(SendError::failed)?.map_err(send_error)
}

fn mailbox(address: &str) -> Result<Mailbox, SendError> {
    address.parse().map_err(|error| SendError::failed(format!("{address:?} is not a mail address: {error}")))
}

/// A server calls a wrong password permanent, but an admin can mend that, so it is tried again.
fn send_error(error: Error) -> SendError {
    match error.status().map(u16::from) {
        Some(code) if REJECTIONS.contains(&code) => SendError::Rejected(with_causes(&error)),
        _ => SendError::failed(with_causes(&error)),
    }
}
