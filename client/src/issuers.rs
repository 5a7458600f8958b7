//! Manages the OpenID Connect providers with which users sign in.

use leasehand_proto::{Wire, v1};

use crate::admin::settle;
use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Client, Error, Issuer, IssuerStatus, Result};

impl Client {
    /// Adds an issuer, or replaces the one of its name. A change to a grant binds the live logins too. For admins.
    pub async fn put_issuer(&self, issuer: Issuer) -> Result<IssuerStatus> {
        let request = v1::PutIssuerRequest { issuer: issuer.to_wire(), plan: false };
        decode(self.session.unary(Effect::Change, request, rpc!(issuers.put_issuer)).await?)
    }

    /// Fails as [`put_issuer`](Self::put_issuer) would, and stores nothing.
    #[doc(hidden)]
    pub async fn check_issuer(&self, issuer: Issuer) -> Result<()> {
        let request = v1::PutIssuerRequest { issuer: issuer.to_wire(), plan: true };
        Ok(self.session.unary(Effect::None, request, rpc!(issuers.put_issuer)).await.map(drop)?)
    }

    /// Every issuer, by name. For users without limits.
    pub async fn issuers(&self) -> Result<Vec<IssuerStatus>> {
        self.find_issuers("").await
    }

    /// One issuer.
    pub async fn issuer(&self, name: &str) -> Result<IssuerStatus> {
        if name.is_empty() {
            return Err(Error::Invalid("an issuer's name cannot be empty".into()));
        }
        self.find_issuers(name).await?.pop().ok_or_else(|| Error::malformed("it holds no issuer"))
    }

    /// Forgets an issuer. Its logins end, and whatever has its users' rights stops starting jobs. For admins.
    pub async fn remove_issuer(&self, name: &str) -> Result<()> {
        let request = v1::RemoveIssuerRequest { name: name.into() };
        settle(self.session.unary(Effect::Change, request, rpc!(issuers.remove_issuer)).await, true).map(drop)
    }

    async fn find_issuers(&self, name: &str) -> Result<Vec<IssuerStatus>> {
        decode(self.session.pages(v1::ListIssuersRequest { name: name.into() }, rpc!(issuers.list_issuers)).await?)
    }
}
