//! Finds out what etcd lets our user do, where etcd's authentication is on.
//!
//! etcd grants rights to keys by prefix, but keeps its maintenance for the root role. Which calls count as maintenance
//! depends on the release: every release guards defragmentation, and later ones guard compaction and status too. So the
//! calls are tried, in forms that change nothing.

use etcd_client::{Client, Error};

use super::WRITE_TIMEOUT;
use super::fault::{is_denial, message};
use super::members::{Members, Repeat};
use crate::store::{Result, Revision, StoreError};

/// Nothing writes this key, so deleting it shows the right to write and leaves the store as it was.
const UNUSED_KEY: &str = "/leasehand/v1/probe";

/// Implements [`Store::check_rights`](crate::store::Store::check_rights). `user` is our name to etcd, if we show it a
/// certificate.
pub(super) async fn check(members: &Members, user: Option<&str>) -> Result<Option<String>> {
    // Only the root role may list roles, and anybody may while authentication is off.
    if is_allowed(members, |mut client| async move { client.role_list().await.map(drop) }).await? {
        return Ok(None);
    }
    let Some(user) = user else {
        return Err(StoreError::Broken(
            "etcd has authentication on, and knows its user by the common name of a client certificate; give \
             --etcd-cert and --etcd-key for a user with the root role, and start etcd with --client-cert-auth"
                .into(),
        ));
    };
    let grant = format!("`etcdctl user grant-role {user} root`");
    if !is_allowed(members, |mut client| async move { client.delete(UNUSED_KEY, None).await.map(drop) }).await? {
        return Err(StoreError::Broken(format!(
            "etcd does not let the user {user:?}, whom --etcd-cert names, write under /leasehand/; start etcd with \
             --client-cert-auth, add that user if it is missing (`etcdctl user add {user} --no-password`), and run \
             {grant}"
        )));
    }
    if !is_allowed(members, try_compaction).await? {
        // etcd may be set to compact by itself, and such a cluster must still start.
        return Ok(Some(format!(
            "etcd does not let the user {user:?} compact its history. Unless etcd compacts by itself, the store will fill \
             up and stop the cluster; run {grant}"
        )));
    }
    Ok(Some(format!(
        "etcd's user {user:?} lacks the root role, so the controllers cannot defragment a store that has filled up, \
         and after an upgrade of etcd could not compact it; run {grant}"
    )))
}

/// etcd checks the right before the revision, and this one is never reached.
async fn try_compaction(mut client: Client) -> std::result::Result<(), Error> {
    match client.compact(Revision::MAX, None).await {
        Err(Error::GRpcStatus(status)) if message(&status) == "mvcc: required revision is a future revision" => Ok(()),
        other => other.map(drop),
    }
}

async fn is_allowed<F>(members: &Members, call: impl Fn(Client) -> F) -> Result<bool>
where
    F: Future<Output = std::result::Result<(), Error>>,
{
    let judged = |client| {
        let answer = call(client);
        async move {
            match answer.await {
                Err(Error::GRpcStatus(status)) if is_denial(&status) => Ok(false),
                other => other.map(|()| true),
            }
        }
    };
    members.call(WRITE_TIMEOUT, Repeat::Always, judged).await
}
