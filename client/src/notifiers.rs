//! Manages the notifiers that send events to webhooks, Slack, PagerDuty and mail.

use leasehand_proto::{Wire, v1};
pub use leasehand_types::{
    EmailReceiver, MailTls, Notification, NotificationState, Notifier, NotifierStatus, PagerDutyReceiver, Receiver,
    Severity, SlackReceiver, WebhookReceiver,
};

use crate::admin::settle;
use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Client, Error, Result};

impl Client {
    /// Adds a notifier, which sends the events from now on; or replaces the one of that name, and takes over its
    /// backlog. For admins.
    pub async fn put_notifier(&self, notifier: Notifier) -> Result<NotifierStatus> {
        let request = v1::PutNotifierRequest { notifier: notifier.to_wire(), plan: false };
        decode(self.session.unary(Effect::Change, request, rpc!(notifiers.put_notifier)).await?)
    }

    /// Fails if [`put_notifier`](Self::put_notifier) would, and stores nothing.
    #[doc(hidden)]
    pub async fn check_notifier(&self, notifier: Notifier) -> Result<()> {
        let request = v1::PutNotifierRequest { notifier: notifier.to_wire(), plan: true };
        self.session.unary(Effect::None, request, rpc!(notifiers.put_notifier)).await?;
        Ok(())
    }

    /// Every notifier, by name. For any user without limits.
    pub async fn notifiers(&self) -> Result<Vec<NotifierStatus>> {
        decode(self.session.pages(v1::ListNotifiersRequest::default(), rpc!(notifiers.list_notifiers)).await?)
    }

    /// One notifier.
    pub async fn notifier(&self, name: &str) -> Result<NotifierStatus> {
        if name.is_empty() {
            return Err(Error::Invalid("a notifier's name cannot be empty".into()));
        }
        let request = v1::ListNotifiersRequest { name: name.into() };
        let found = self.session.pages(request, rpc!(notifiers.list_notifiers)).await?.pop();
        decode(found.ok_or_else(|| Error::malformed("it holds no notifier"))?)
    }

    /// Forgets a notifier and its backlog. For admins.
    pub async fn remove_notifier(&self, name: &str) -> Result<()> {
        let request = v1::RemoveNotifierRequest { name: name.into() };
        settle(self.session.unary(Effect::Change, request, rpc!(notifiers.remove_notifier)).await, true).map(drop)
    }

    /// Sends a sample message once. If the receiver does not take it, that is in the answer's `state` and `detail`, and
    /// is no error. For admins.
    pub async fn test_notifier(&self, name: &str) -> Result<Notification> {
        let request = v1::TestNotifierRequest { name: name.into() };
        decode(self.session.unary(Effect::LengthyChange, request, rpc!(notifiers.test_notifier)).await?)
    }
}
