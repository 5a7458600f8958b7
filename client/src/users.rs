//! Manages users.

use std::path::Path;

use leasehand_proto::{Wire, v1};
use leasehand_transport::{Credentials, CredentialsError, PrivateKey, files};

use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Client, Error, Result, User, UserSpec};

impl Client {
    /// The name of the user whose profile this client has.
    pub fn user_name(&self) -> String {
        self.session.user_name()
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

    /// Every user, by name. One with a TTL is forgotten a day after it.
    pub async fn users(&self) -> Result<Vec<User>> {
        let pages = self.session.pages(v1::ListUsersRequest {}, rpc!(users.list_users)).await?;
        pages.into_iter().flat_map(|page| page.users).map(decode).collect()
    }

    /// Refuses a user's identity from now on. Their streams close and their waiting jobs fail; running jobs go on.
    pub async fn revoke_user(&self, name: &str) -> Result<()> {
        let request = v1::RevokeUserRequest { name: name.into() };
        Ok(self.session.unary(Effect::Change, request, rpc!(users.revoke_user)).await.map(drop)?)
    }

    async fn put_user(&self, name: &str, spec: UserSpec, dir: &Path, replace: bool) -> Result<User> {
        let local = |error: CredentialsError| Error::Invalid(error.to_string());
        match Credentials::load(dir) {
            Err(CredentialsError::Missing(_)) => {}
            Ok(earlier) if replace && earlier.identity().name.eq_ignore_ascii_case(name.trim()) => {}
            Ok(earlier) => {
                let (dir, name) = (dir.display(), &earlier.identity().name);
                return Err(Error::Invalid(format!("{dir} holds the profile of {name}; choose another directory")));
            }
            Err(error) => return Err(local(error)),
        }
        // A key that could not be saved would leave a user whom nobody is, or lock out the one that it replaced.
        let probe = dir.join(".writable");
        files::create_dir(dir).and_then(|()| files::replace(&probe, "")).map_err(local)?;
        _ = std::fs::remove_file(probe);

        let key = PrivateKey::generate().map_err(local)?;
        let signing_request = key.signing_request().map_err(local)?.into();
        let request = v1::AddUserRequest { name: name.into(), spec: spec.to_wire(), signing_request, replace };
        let added = self.session.unary(Effect::Change, request, rpc!(users.add_user)).await?;
        let profile = Credentials::new(key, &added.certificate, &added.authorities, self.session.addresses());
        profile.map_err(Error::malformed)?.save(dir).map_err(|error| Error::Io(std::io::Error::other(error)))?;
        decode(added.user)
    }
}
