//! Writes plain text as the template that gives it.

use crate::Workflow;
use crate::template::is_template;

/// The template that expands to exactly this text.
pub fn escape(text: &str) -> String {
    if !is_template(text) {
        return text.to_owned();
    }
    let mut pieces = text.split('{');
    let mut escaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        // An empty piece stands before another brace.
        escaped += if piece.is_empty() || piece.starts_with(['%', '#']) { "{{ '{' }}" } else { "{" };
        escaped += piece;
    }
    escaped
}

impl Workflow {
    /// Turns [`templates`](Workflow::templates) on, as it is for every file, and keeps what each text comes to.
    #[doc(hidden)]
    pub fn use_templates(&mut self) {
        if std::mem::replace(&mut self.templates, true) {
            return;
        }
        self.name = escape(&self.name);
        for step in self.all_steps_mut() {
            // The mapping fails only if its function does.
            _ = step.map_texts(|_, text| Ok(escape(text)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::Context;

    #[test]
    fn escaped_text_expands_to_itself() {
        let signs = ["{", "}", "%", "#", "-", " ", "\r\n"];
        for number in 0..signs.len().pow(4) {
            let text = String::from_iter((0..4).map(|place| signs[number / signs.len().pow(place) % signs.len()]));
            assert_eq!(Context::default().render(&escape(&text)).unwrap(), text);
        }
    }
}
