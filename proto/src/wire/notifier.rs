//! The proto forms of notifiers, and of what is stored of them.

use leasehand_types::exhaustive::{Exhaustive, Twin};
use leasehand_types::records::{NotifierCursor, NotifierRecord, OpenAlert};
use leasehand_types::{
    EmailReceiver, MailTls, Notification, NotificationState, Notifier, NotifierStatus, PagerDutyReceiver, Receiver,
    Severity, SlackReceiver, WebhookReceiver,
};

use super::{Wire, WireError};
use crate::v1;
use crate::v1::notifier::Receiver as Kind;

message!(sdk Notifier => v1::Notifier {
    name, description, tags, when, from, receiver, output, give_up_after = give_up_after_ms, ca, proxy, dashboard,
    from_config,
});
message!(sdk WebhookReceiver => v1::WebhookReceiver { url, url_secret, signing_secret, token_secret, body, content_type });
message!(sdk SlackReceiver => v1::SlackReceiver { url_secret });
message!(sdk PagerDutyReceiver => v1::PagerDutyReceiver { routing_key_secret, severity, url });
message!(sdk EmailReceiver => v1::EmailReceiver { server, port, tls, user, password_secret, from, to });
message!(sdk NotifierStatus => v1::NotifierStatus {
    notifier, author, cursor, backlog, backlog_capped, oldest = oldest_ms, delivered, given_up, failed_attempts,
    failing_since = failing_since_ms, retry_at = retry_at_ms, last_error, last_delivered_at = last_delivered_at_ms,
    open_alerts, deliveries,
});
message!(sdk Notification => v1::Notification {
    id, time = time_ms, state, first_event, last_event, events, attempts, detail,
});
message!(NotifierRecord => v1::NotifierRecord { notifier, author, id, version });
message!(NotifierCursor => v1::NotifierCursor {
    name, through, delivered, given_up, failed_attempts, failing_since = failing_since_ms, last_error,
    last_delivered_at = last_delivered_at_ms, deliveries, alerts,
});
message!(OpenAlert => v1::OpenAlert { dedup_key, subjects });

choice!(Severity => v1::Severity { Error, Critical, Warning, Info });
choice!(MailTls => v1::MailTls { StartTls, Implicit, None });
choice!(NotificationState => v1::NotificationState { Failed, Delivered, GivenUp } else Failed);

impl Wire<Option<Kind>> for Receiver {
    fn to_wire(self) -> Option<Kind> {
        Some(match self.into_twin() {
            Twin::<Receiver>::Webhook(hook) => Kind::Webhook(hook.to_wire()),
            Twin::<Receiver>::Slack(slack) => Kind::Slack(slack.to_wire()),
            Twin::<Receiver>::PagerDuty(pager) => Kind::Pagerduty(pager.to_wire()),
            Twin::<Receiver>::Email(email) => Kind::Email(email.to_wire()),
        })
    }

    /// A kind that only a newer version knows becomes a webhook with no URL. A listing that has one then still works,
    /// and the leader refuses it if it is put back.
    fn from_wire(wire: Option<Kind>) -> Result<Self, WireError> {
        Ok(match wire {
            Some(Kind::Webhook(hook)) => Receiver::Webhook(Wire::from_wire(hook)?),
            Some(Kind::Slack(slack)) => Receiver::Slack(Wire::from_wire(slack)?),
            Some(Kind::Pagerduty(pager)) => Receiver::PagerDuty(Wire::from_wire(pager)?),
            Some(Kind::Email(email)) => Receiver::Email(Wire::from_wire(email)?),
            None => Receiver::default(),
        })
    }
}
