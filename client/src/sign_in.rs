//! Trades an OpenID Connect token for an identity.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use leasehand_proto::v1;
use leasehand_transport::{Credentials, CredentialsError, LoginLink, Proxy};
use leasehand_types::limits::MAX_ID_TOKEN_BYTES;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::dial::{DialSettings, dial_linked};
use crate::error::{decode, is_transient};
use crate::profile::Profile;
use crate::retry::describe;
use crate::retry_budget::RetryBudget;
use crate::session::{Patience, Session};
use crate::stubs::rpc;
use crate::users::{check_writable, generate_key, local};
use crate::{Client, Error, Identity, Result};

/// A controller closes a connection without a certificate after this long.
const ANSWER_WITHIN: Duration = Duration::from_secs(15);

/// The way into a cluster for the holders of one issuer's tokens. [`ClientBuilder::sign_in`](crate::ClientBuilder::sign_in)
/// makes one.
///
/// ```no_run
/// # async fn example(link: &str, token: &str) -> leasehand_client::Result<()> {
/// let login = leasehand_client::Client::builder().sign_in(link)?.with_token(token).await?;
/// println!("{} hosts", login.client().hosts("all").await?.len());
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct SignIn {
    link: LoginLink,
    patience: Patience,
    proxy: Proxy,
}

/// A login: a key that was made here, and a certificate for it that never renews.
pub struct SignedIn {
    identity: Identity,
    credentials: Credentials,
    through: SignIn,
}

/// What a client needs to get a token from an issuer's provider.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Provider {
    pub url: String,
    pub client_id: String,
    pub scopes: Vec<String>,
    pub redirect_port: Option<u16>,
    /// The only certificate authorities to trust for it, as PEM text, or empty for the system's.
    pub ca: String,
}

impl SignIn {
    pub(crate) fn new(link: LoginLink, patience: Patience, proxy: Proxy) -> SignIn {
        SignIn { link, patience, proxy }
    }

    /// The issuer's name.
    pub fn issuer(&self) -> &str {
        &self.link.issuer
    }

    /// Trades an ID token, such as a pipeline's own. The cluster takes each token once.
    pub async fn with_token(&self, token: &str) -> Result<SignedIn> {
        self.with_token_and_nonce(token, "").await
    }

    /// The same for a token that was asked for with the nonce of this secret.
    #[doc(hidden)]
    pub async fn with_token_and_nonce(&self, token: &str, nonce_secret: &str) -> Result<SignedIn> {
        let (key, signing_request) = generate_key()?;
        // Enough of a token that is too large is sent for the cluster to refuse it, and so to have that on record.
        let token = token.trim_start_matches('\u{feff}').trim();
        let token = token[..token.ceil_char_boundary(MAX_ID_TOKEN_BYTES + 1)].to_owned();
        let issuer = self.link.issuer.clone();
        let request = v1::LogInRequest { issuer, token, signing_request, nonce_secret: nonce_secret.into() };
        let (issued, controllers) = self.call(request, rpc!(logins.log_in)).await?;
        let credentials = Credentials::new(key, &issued.certificate, &issued.authorities, controllers);
        let credentials = credentials.map_err(Error::malformed)?;
        Ok(SignedIn { identity: decode(issued.identity)?, credentials, through: self.clone() })
    }

    #[doc(hidden)]
    pub async fn provider(&self) -> Result<Provider> {
        let request = v1::GetProviderRequest { issuer: self.link.issuer.clone() };
        let v1::Provider { url, client_id, scopes, redirect_port, ca } =
            self.call(request, rpc!(logins.get_provider)).await?.0;
        Ok(Provider { url, client_id, scopes, redirect_port: redirect_port.and_then(|port| port.try_into().ok()), ca })
    }

    /// Refuses a directory that cannot take a login. Ask before getting a token, which can be used only once.
    #[doc(hidden)]
    pub fn check_profile(dir: &Path) -> Result<()> {
        match Credentials::load(dir) {
            // Its key may be the only one that its user has.
            Ok(earlier) if !earlier.is_login() => Err(Error::Invalid(format!(
                "{} holds the profile of {}, which a login would destroy; choose another directory",
                dir.display(),
                earlier.identity().name
            ))),
            Ok(_) | Err(CredentialsError::Missing(_)) => check_writable(dir),
            Err(error) => Err(local(error)),
        }
    }

    /// Both calls can be repeated freely. Also returns the addresses, with the one that answered first.
    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: Q,
        rpc: impl Fn(Channel, Q) -> F,
    ) -> Result<(A, Vec<String>)> {
        let (mut link, settings) = (self.link.clone(), DialSettings::new(self.proxy.clone()));
        let mut budget = RetryBudget::from_now(self.patience.calls);
        loop {
            let cause = match dial_linked(&link, &settings).await {
                Err(failure) if failure.permanent => return Err(Error::Denied(failure.cause)),
                Err(failure) => failure.cause,
                Ok(connection) => {
                    let position = link.controllers.iter().position(|address| **address == *connection.address);
                    link.controllers.rotate_left(position.unwrap_or(0));
                    let answer = timeout(ANSWER_WITHIN, rpc(connection.channel.clone(), request.clone())).await;
                    match answer.unwrap_or_else(|_| Err(Status::unavailable("no answer came"))) {
                        Ok(answer) => return Ok((answer.into_inner(), link.controllers)),
                        Err(status) if !is_transient(&status) => return Err(Error::refusal(&status)),
                        Err(status) => describe(&connection, &status),
                    }
                }
            };
            link.controllers.rotate_left(1);
            if !budget.pause().await {
                return Err(Error::Unavailable(format!("cannot sign in: {cause}")));
            }
        }
    }
}

impl SignedIn {
    /// Who has signed in, with which rights, and until when.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// A client that has this login. It connects with its first call, and writes nothing to disk.
    pub fn client(&self) -> Client {
        let (SignIn { patience, proxy, .. }, credentials) = (self.through.clone(), self.credentials.clone());
        let addresses = credentials.controllers.clone();
        Client { session: Arc::new(Session::new(Profile::in_memory(credentials), addresses, false, patience, proxy)) }
    }

    /// Writes it as a profile, in place of an earlier login. A directory with a profile of another kind is refused.
    pub fn save(&self, dir: impl AsRef<Path>) -> Result<()> {
        SignIn::check_profile(dir.as_ref())?;
        self.credentials.save(dir.as_ref()).map_err(local)
    }
}

impl fmt::Debug for SignIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SignIn").field(&self.link.to_string()).finish()
    }
}

impl fmt::Debug for SignedIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SignedIn").field(&self.identity).finish()
    }
}
