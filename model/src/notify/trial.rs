//! Tries a notifier's `body` on a sample, so that its author hears of a fault before an event meets it.

use super::Message;
use crate::records::NotifierRecord;
use crate::{Notifier, Receiver, Timestamp};

/// What its author should know: [`Notifier::warnings`], and that its `body` fails.
pub fn warnings(notifier: &Notifier) -> Vec<String> {
    notifier.warnings().into_iter().chain(try_body(notifier)).collect()
}

/// A body for other events than the sample may lack values in it, but must still give JSON.
pub fn try_body(notifier: &Notifier) -> Option<String> {
    if !matches!(&notifier.receiver, Receiver::Webhook(hook) if !hook.body.is_empty()) {
        return None;
    }
    let record = NotifierRecord { notifier: notifier.clone(), ..Default::default() };
    let (messages, details) = Message::samples(record.into(), Timestamp(0), 0);
    let sample = messages.first()?;
    let error = sample.payload(&details).err()?;
    let triggers = notifier.triggers().unwrap_or_default();
    let is_wanted = triggers.iter().any(|trigger| trigger.tag.matches(&sample.entries[0].event.tag));
    (is_wanted || error.detail().contains("does not give JSON"))
        .then(|| format!("a sample of a failed run would be sent without the notifier's {}", error.detail()))
}
