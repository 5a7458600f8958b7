//! The dashboard for a team: over TLS, and with no rights of its own. Each viewer signs in, and every call to the cluster
//! is made with that viewer's login.

mod certificate;
mod cookies;
mod reads;
mod sessions;
mod site;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueHint;
use futures::StreamExt;
use leasehand_client::SignIn;
use leasehand_controller::pki::{Listener, Lobby, Pass};
use reqwest::Url;
use serde_json::json;
use tokio::task::JoinSet;

use self::certificate::Certificate;
use self::site::Site;
use super::server;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::oidc::{self, CALLBACK};
use crate::signals::StopSignals;

/// The most connections that have shown a session. Further ones wait their turn.
const MAX_VIEWERS: usize = 4_096;
/// The most that have not. Past this the oldest is closed, so that idle connections keep no viewer waiting.
const MAX_STRANGERS: usize = 1_024;
/// How often it lets go of the sessions that are over, and looks for a renewed certificate.
const UPKEEP_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "shared")]
#[command(next_help_heading = "For a team")]
pub struct Args {
    /// Serve everybody who signs in, at this address and port
    #[arg(long, value_name = "ADDR", requires_all = ["login", "cert", "key"])]
    listen: Option<String>,
    /// The link of the issuer that they sign in with, from `leasehand issuer show`
    #[arg(long, value_name = "LINK", requires = "listen")]
    login: Option<String>,
    /// The certificate chain, in PEM; it is read again when it changes
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "listen")]
    cert: Option<PathBuf>,
    /// Its key, in PEM
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "listen")]
    key: Option<PathBuf>,
    /// The only address to answer as, such as a proxy's [default: any that the certificate is for]
    #[arg(long, value_name = "URL", requires = "listen", value_parser = parse_origin)]
    url: Option<String>,
    #[command(flatten)]
    provider: oidc::Options,
}

pub struct Settings {
    listen: String,
    sign_in: SignIn,
    certificate: Arc<Certificate>,
    origin: Option<String>,
    provider: oidc::Settings,
}

impl Args {
    /// None if the dashboard is not to be shared.
    pub fn settings(self, cx: &Context) -> Result<Option<Settings>, Failure> {
        let Args { listen: Some(listen), login: Some(link), cert: Some(cert), key: Some(key), url, provider } = self
        else {
            return Ok(None);
        };
        // Without a port it would get the default one, which is a controller's.
        if listen.rsplit_once(':').is_none_or(|(_, port)| port.trim().parse::<u16>().is_err()) {
            return Err(Failure::invalid("--listen needs a host and a port, such as 0.0.0.0:7480"));
        }
        let sign_in =
            cx.builder().sign_in(&link).map_err(|error| Failure::invalid(format_args!("--login: {error}")))?;
        if let Some(warning) = leasehand_transport::files::exposure(&key) {
            cx.console.note(Tone::Warning, warning);
        }
        let certificate = Arc::new(Certificate::read(cert, key)?);
        Ok(Some(Settings { listen, sign_in, certificate, origin: url, provider: provider.settings(cx)? }))
    }
}

pub async fn run(cx: &Context, settings: Settings) -> Result<(), Failure> {
    let listener = Listener::bind_with(&settings.listen, settings.certificate.clone().server_config()?);
    let listener = listener.map_err(Failure::invalid)?;
    let url = settings.origin.clone().unwrap_or_else(|| format!("https://{}", listener.local_addr()));
    let (site, mut stops) = (Arc::new(Site::new(settings)), StopSignals::new()?);
    let redirect = format!("https://NAME:{}{CALLBACK}", listener.local_addr().port());
    let redirect = site.settings.origin.as_ref().map_or(redirect, |origin| format!("{origin}{CALLBACK}"));
    cx.answer(&json!({"url": url, "issuer": site.settings.sign_in.issuer()}), format_args!("dashboard: {url}"));
    cx.console.note(Tone::Dim, format_args!("the provider must allow the redirect address {redirect}"));
    cx.console.flush().await?;
    tokio::select! {
        () = serve(listener, &site) => Err(Failure::internal("the port has closed")),
        failure = keep_up(cx, &site) => Err(failure),
        () = stops.next(true) => Ok(()),
    }
}

async fn serve(listener: Listener, site: &Arc<Site>) {
    let (mut incoming, mut connections, mut strangers) =
        (pin!(listener.incoming()), JoinSet::new(), Lobby::new(MAX_STRANGERS));
    loop {
        let (is_crowded, viewers) = (strangers.is_full(), connections.len() - strangers.count());
        tokio::select! {
            biased;
            Some(_) = connections.join_next() => {}
            accepted = incoming.next(), if !is_crowded && viewers < MAX_VIEWERS => {
                let Some(Ok(connection)) = accepted else { return };
                let (site, pass) = (site.clone(), Pass::default());
                let own = pass.clone();
                let answer = move |head, body| site.clone().answer(own.clone(), head, body);
                strangers.enter(connections.spawn(server::converse(connection, answer)), pass);
            }
            () = strangers.make_room(), if is_crowded => {}
        }
    }
}

/// Returns only if the link is wrong, which no waiting would mend. A cluster or provider that is down is only warned of,
/// since a dashboard may well start before them.
async fn keep_up(cx: &Context, site: &Site) -> Failure {
    let mut warning = match site.provider().await {
        Err(failure) if failure.kind() != Kind::Unavailable => return failure,
        found => found.err().map(|failure| format!("nobody can sign in for now: {}", failure.message())),
    };
    loop {
        if let Some(warning) = warning {
            cx.console.note(Tone::Warning, format_args!("warning: {warning}"));
            _ = cx.console.flush().await;
        }
        tokio::time::sleep(UPKEEP_EVERY).await;
        site.sessions.end_idle().await;
        warning =
            site.settings.certificate.reload().err().map(|failure| format!("{}; the old one stays", failure.message()));
    }
}

fn parse_origin(text: &str) -> Result<String, String> {
    let url = Url::parse(text.trim())
        .ok()
        .filter(|url| url.scheme() == "https" && url.path() == "/" && url.query().is_none());
    url.map(|url| url.origin().ascii_serialization())
        .ok_or_else(|| "write it as https://NAME or https://NAME:PORT".into())
}
