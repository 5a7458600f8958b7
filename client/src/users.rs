//! Manages users.

use std::path::Path;

use leasehand_proto::{Wire, v1};
use leasehand_transport::{Credentials, CredentialsError, PrivateKey, files};

use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Bytes, Client, Error, Identity, Result, User, UserSpec};

impl Client {
    /// The name of the user whose profile this client has.
    pub fn user_name(&self) -> String {
        self.session.user_name()
    }

    /// Whom the cluster takes this client for, and with which rights.
    pub async fn whoami(&self) -> Result<Identity> {
        decode(self.session.unary(Effect::None, v1::WhoAmIRequest {}, rpc!(users.who_am_i)).await?)
    }

    /// Ends the [login](crate::SignIn) that this client has. The user's other logins, and their runs, go on.
    pub async fn log_out(&self) -> Result<()> {
        match self.session.unary(Effect::Change, v1::LogOutRequest {}, rpc!(users.log_out)).await.map_err(Error::from) {
            // It has ended already, perhaps by this very call, whose connection was closed before the answer.
            Ok(_) | Err(Error::Denied(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A warning if other users of this machine can read the profile's key.
    #[doc(hidden)]
    pub fn key_exposure(&self) -> Option<String> {
        Credentials::exposure(self.session.profile_dir()?)
    }

    /// Adds a user, and writes their profile to `dir`, which must not hold one. Their key is made here.
    ///
    /// The name must be free, or that of a user who has expired.
    pub async fn add_user(&self, name: &str, spec: UserSpec, dir: impl AsRef<Path>) -> Result<User> {
        self.put_user(name, spec, dir.as_ref(), false).await
    }

    /// The same, but a user of that name loses their key and rights, and the new one has their runs, rules and
    /// schedules. `dir` may hold an earlier profile of that name.
    pub async fn replace_user(&self, name: &str, spec: UserSpec, dir: impl AsRef<Path>) -> Result<User> {
        self.put_user(name, spec, dir.as_ref(), true).await
    }

    /// Adds a user whose key is thrown away, to be the owner of runbooks, schedules and rules. With `replace`, a user of
    /// that name loses their key and rights. [`rekey_user`](Self::rekey_user) gives the account a profile.
    pub async fn add_service_account(&self, name: &str, spec: UserSpec, replace: bool) -> Result<User> {
        decode(self.issue(name, spec, generate_key()?.1, replace).await?.user)
    }

    /// Gives an active user a new key, and writes their profile to `dir`, which may hold their old one. Their rights and their
    /// expiry stay, and the old key stops working.
    pub async fn rekey_user(&self, name: &str, dir: impl AsRef<Path>) -> Result<User> {
        let (key, signing_request) = new_key(name, dir.as_ref(), true)?;
        let request = v1::RekeyUserRequest { name: name.into(), signing_request };
        let issued = self.session.unary(Effect::Change, request, rpc!(users.rekey_user)).await?;
        self.save_profile(key, issued, dir.as_ref())
    }

    /// Every user, by name. One with a TTL is forgotten a day after it.
    pub async fn users(&self) -> Result<Vec<User>> {
        let pages = self.session.pages(v1::ListUsersRequest {}, rpc!(users.list_users)).await?;
        pages.into_iter().flat_map(|page| page.users).map(decode).collect()
    }

    /// Refuses a user's identity from now on. Their streams close, their waiting work ends for good, and their rules and
    /// schedules are paused. Running jobs go on.
    pub async fn revoke_user(&self, name: &str) -> Result<()> {
        self.revoke_user_and_list(name).await.map(drop)
    }

    /// The same, and returns the names of their rules and of their schedules.
    #[doc(hidden)]
    pub async fn revoke_user_and_list(&self, name: &str) -> Result<(Vec<String>, Vec<String>)> {
        let request = v1::RevokeUserRequest { name: name.into() };
        let revoked = self.session.unary(Effect::Change, request, rpc!(users.revoke_user)).await?;
        Ok((revoked.rules, revoked.schedules))
    }

    /// Lets a revoked user sign in with an issuer again. Their earlier logins and runs stay void, and their rules and
    /// schedules paused.
    pub async fn reinstate_user(&self, name: &str) -> Result<()> {
        let request = v1::ReinstateUserRequest { name: name.into() };
        Ok(self.session.unary(Effect::Change, request, rpc!(users.reinstate_user)).await.map(drop)?)
    }

    async fn put_user(&self, name: &str, spec: UserSpec, dir: &Path, replace: bool) -> Result<User> {
        let (key, signing_request) = new_key(name, dir, replace)?;
        self.save_profile(key, self.issue(name, spec, signing_request, replace).await?, dir)
    }

    async fn issue(&self, name: &str, spec: UserSpec, key: Bytes, replace: bool) -> Result<v1::AddUserResponse> {
        // An older controller would drop `own_runs`, and make a viewer who sees everything.
        self.require(spec.required_features(), Effect::Change).await?;
        let request = v1::AddUserRequest { name: name.into(), spec: spec.to_wire(), signing_request: key, replace };
        Ok(self.session.unary(Effect::Change, request, rpc!(users.add_user)).await?)
    }

    fn save_profile(&self, key: PrivateKey, issued: v1::AddUserResponse, dir: &Path) -> Result<User> {
        let profile = Credentials::new(key, &issued.certificate, &issued.authorities, self.session.addresses());
        profile.map_err(Error::malformed)?.save(dir).map_err(|error| Error::Io(std::io::Error::other(error)))?;
        decode(issued.user)
    }
}

/// A key and its signing request, if `dir` can take the profile. With `replace`, it may hold an earlier one of that name.
fn new_key(name: &str, dir: &Path, replace: bool) -> Result<(PrivateKey, Bytes)> {
    match Credentials::load(dir) {
        Err(CredentialsError::Missing(_)) => {}
        Ok(earlier) if replace && earlier.identity().name.eq_ignore_ascii_case(name.trim()) => {}
        Ok(earlier) => {
            let (dir, name) = (dir.display(), &earlier.identity().name);
            return Err(Error::Invalid(format!("{dir} holds the profile of {name}; choose another directory")));
        }
        Err(error) => return Err(local(error)),
    }
    check_writable(dir).and_then(|()| generate_key())
}

/// A key that could not be saved would leave a user whom nobody is, lock out the one that it replaced, or waste a token.
pub(crate) fn check_writable(dir: &Path) -> Result<()> {
    let probe = dir.join(".writable");
    files::create_dir(dir).and_then(|()| files::replace(&probe, "")).map_err(local)?;
    _ = std::fs::remove_file(probe);
    Ok(())
}

pub(crate) fn generate_key() -> Result<(PrivateKey, Bytes)> {
    let key = PrivateKey::generate().map_err(local)?;
    let signing_request = key.signing_request().map_err(local)?.into();
    Ok((key, signing_request))
}

pub(crate) fn local(error: CredentialsError) -> Error {
    Error::Invalid(error.to_string())
}
