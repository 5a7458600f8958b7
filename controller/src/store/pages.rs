//! Reads a span that may be too large to hold at once.

use super::{Item, MAX_PAGE, Result, Span, Store};

/// The pages of a span, each as the store then stands.
pub struct Pages<'a> {
    store: &'a dyn Store,
    /// What is left to read.
    span: Option<Span>,
    limit: usize,
}

impl<'a> Pages<'a> {
    pub fn new(store: &'a dyn Store, span: Span) -> Self {
        Self { store, span: Some(span), limit: MAX_PAGE }
    }

    /// No page is empty.
    pub async fn next(&mut self) -> Result<Option<Vec<Item>>> {
        let Some(span) = &self.span else { return Ok(None) };
        let page = self.store.range(span, self.limit, None).await?;
        self.span = page.items.last().filter(|_| page.more).map(|last| span.after(&last.key));
        self.limit = page.items.len() * 2;
        Ok(Some(page.items).filter(|items| !items.is_empty()))
    }
}
