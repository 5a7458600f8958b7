//! Keeps track, while a guarded template runs, of which parts of each text are untrusted.
//!
//! No value is altered, so the template takes the same course as without the guard. A text whose parts are known gets an
//! allocation of its own, and is looked up by that address, which an equal text from an event cannot have. Any other
//! text is judged as a whole, by the taint of the expression that gave it.
//!
//! To learn where an operation has put its operands, it is done a second time, with a placeholder for each untrusted
//! part. That counts only if it gives the same text once the parts are put back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use minijinja::value::{Object, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::Site;
use crate::limits::MAX_TEMPLATE_OPERAND_BYTES;
use crate::template::weight::{self, Purpose};
use crate::template::{inserted_text, price, target, usage};

// The filters that `rewrite` adds to a guarded template. No template can name them.
/// Gives what is about to be written, with a placeholder for each untrusted part.
pub const SET_ASIDE: &str = "<trace-set-aside>";
/// Puts the parts back into the text that a block has written.
pub const ASSEMBLE: &str = "<trace-assemble>";
/// The engine copies the text that a macro or a `{% filter %}` gives. The first of these keeps the original, and the
/// second puts it in the place of the copy.
pub const RETURN: &str = "<trace-return>";
pub const RETURNED: &str = "<trace-returned>";
/// Notes that a value is the author's own.
pub const OWN: &str = "<trace-own>";
/// Keeps an operand for the [`RESULT`] that follows, which repeats the [`Operation`].
pub const OPERAND: &str = "<trace-operand>";
pub const RESULT: &str = "<trace-result>";

/// It stands before and after the number of a part that was set aside. No argument or path can hold one.
const DELIMITER: char = '\0';
/// The longest list whose items are each noted as the author's own.
const MAX_OWN_ITEMS: usize = 256;
/// The work of keeping a text or a part, and the bytes that are kept for one more unit.
const WORK_PER_PART: u64 = 12;
const BYTES_PER_WORK: usize = 8;

thread_local! {
    /// It is `None` unless a guarded template is running.
    static TRACE: RefCell<Option<Trace>> = RefCell::default();
}

/// An untrusted part of a text.
#[derive(Clone)]
pub struct Insertion {
    pub range: Range<usize>,
    pub site: Site,
    /// It is exactly one word that `quote` made.
    pub is_quoted: bool,
    /// It is a caller's list of plain names, which a target writes as their union.
    pub is_list_of_names: bool,
}

/// Something that builds a text from its operands.
#[derive(Debug)]
pub enum Operation {
    Concatenate,
    /// These have a name, and a count of operands that includes the value.
    Filter(&'static str, usize),
    Method(&'static str, usize),
}

#[derive(Default)]
struct Trace {
    /// By address. Each text is kept, so that its address is not used again.
    known: HashMap<usize, (Value, Origin)>,
    /// The parts that placeholders stand for, each with the text that holds it.
    set_aside: Vec<(Value, Insertion)>,
    operands: Vec<(Value, Site)>,
    returned: Option<Value>,
}

enum Origin {
    Quote,
    /// All but these parts is the author's.
    Parts(Vec<Insertion>),
}

impl Object for Operation {}

pub fn install(environment: &mut Environment<'_>) {
    environment.add_filter(SET_ASIDE, |state: &State, value: Value, site: &Site| {
        if is_harmless(&value, *site) {
            return Ok(value);
        }
        weight::charge_traversal(state, std::slice::from_ref(&value), Purpose::Operand)?;
        let is_list_of_names = site.taint.all().has_caller() && target::is_list_of_names(&value);
        let text = if value.as_str().is_some() { value } else { inserted_text(&value)?.into() };
        with_trace(|trace| {
            let hidden = trace.hide_text(state, &text, *site);
            if let Some((_, part)) = trace.set_aside.last_mut().filter(|_| is_list_of_names) {
                part.is_list_of_names = true;
            }
            hidden
        })
    });
    environment.add_filter(ASSEMBLE, |state: &State, written: Value| {
        with_trace(|trace| {
            let (text, parts) = trace
                .put_back(written.as_str().unwrap_or_default(), MAX_TEMPLATE_OPERAND_BYTES)
                .ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "the text holds a NUL character"))?;
            trace.keep(state, &text, written.is_safe(), Origin::Parts(parts))
        })
    });
    environment.add_filter(RETURN, |value: Value| with_trace(|trace| trace.returned.insert(value).clone()));
    environment.add_filter(RETURNED, |value: Value| {
        let original = with_trace(|trace| trace.returned.take());
        let is_same = |text: &Value| text.as_str().is_some_and(|text| Some(text) == value.as_str());
        original.filter(|text| is_same(text) && text.is_safe() == value.is_safe()).unwrap_or(value)
    });
    environment.add_filter(OWN, |state: &State, value: Value| with_trace(|trace| trace.own(state, value)));
    environment.add_filter(OPERAND, |value: Value, site: &Site| {
        with_trace(|trace| trace.operands.push((value.clone(), *site)));
        value
    });
    environment.add_filter(RESULT, repeat);
}

/// Must come before a guarded template runs.
pub fn begin() {
    TRACE.set(Some(Trace::default()));
}

/// Forgets the values of a template that has ended.
pub fn reset() {
    TRACE.take();
}

/// Notes a word that `quote` has made, if the template is guarded.
pub fn note_quoted(word: Value) -> Value {
    TRACE.with_borrow_mut(|trace| match (trace, word.as_str()) {
        (Some(trace), Some(text)) => trace.insert(text, false, Origin::Quote),
        _ => word.clone(),
    })
}

/// The real output of a guarded template, with its untrusted parts. Returns `None` if it has delimiters of its own.
pub fn finish(output: &str) -> Option<(String, Vec<Insertion>)> {
    TRACE.take()?.put_back(output, MAX_TEMPLATE_OPERAND_BYTES)
}

fn with_trace<T>(work: impl FnOnce(&mut Trace) -> T) -> T {
    // The author did not write the instructions that call these filters.
    usage::refund(2);
    TRACE.with_borrow_mut(|trace| work(trace.get_or_insert_default()))
}

/// Finds the untrusted parts of an operation's result. Where it cannot, the result stays unknown.
fn repeat(state: &mut State, result: Value, operation: &Operation) -> Result<Value, Error> {
    let count = match *operation {
        Operation::Concatenate => 2,
        Operation::Filter(_, count) | Operation::Method(_, count) => count,
    };
    let operands = with_trace(|trace| trace.operands.split_off(trace.operands.len().saturating_sub(count)));
    let Some(text) = result.as_str() else { return Ok(result) };
    let (earlier, hidden) = with_trace(|trace| {
        let earlier = trace.set_aside.len();
        let hidden = operands.iter().map(|(value, site)| trace.hide(state, value, *site));
        (earlier, hidden.collect::<Result<Option<Vec<_>>, _>>())
    });
    let repeated = match (operation, hidden?.as_deref()) {
        (Operation::Concatenate, Some([left, right])) => Some(Value::from(format!("{left}{right}"))),
        (Operation::Filter(name, _), Some(all)) => state.apply_filter(price::filter_alias(name), all).ok(),
        (Operation::Method(name, _), Some([value, others @ ..])) => value.call_method(state, name, others).ok(),
        _ => None,
    };
    with_trace(|trace| {
        let found = repeated.and_then(|repeated| trace.put_back(repeated.as_str()?, text.len()));
        let placeholders = trace.set_aside.drain(earlier..).len();
        // An operation that has removed a placeholder tells nothing about what it does with the real part.
        match found.filter(|(same, parts)| same == text && parts.len() >= placeholders) {
            Some((_, parts)) => trace.keep(state, text, result.is_safe(), Origin::Parts(parts)),
            None => Ok(result.clone()),
        }
    })
}

/// Whether a value is data wherever it stands. A caller's negative number is not, as `kill -1` shows.
fn is_harmless(value: &Value, site: Site) -> bool {
    if value.kind() == ValueKind::Number {
        return !(site.taint.all().may_choose_sign() && value.to_string().starts_with('-'));
    }
    value.kind() == ValueKind::Bool || (value.as_str().is_none() && !value.is_true())
}

impl Trace {
    fn own(&mut self, state: &State, value: Value) -> Result<Value, Error> {
        let mut own_text = |value: Value| match value.as_str() {
            Some(text) => self.keep(state, text, value.is_safe(), Origin::Parts(Vec::new())),
            None => usage::charge_work(state, 1).map(|()| value),
        };
        if value.kind() == ValueKind::Seq && !value.is_tuple() && value.len() <= Some(MAX_OWN_ITEMS) {
            value.try_iter()?.map(own_text).collect::<Result<Vec<_>, _>>().map(Value::from)
        } else {
            own_text(value)
        }
    }

    /// An operand with placeholders for its untrusted parts, if it is a text or a list of texts.
    fn hide(&mut self, state: &State, value: &Value, site: Site) -> Result<Option<Value>, Error> {
        let mut hide_item = |item: &Value| match item.as_str() {
            Some(_) => self.hide_text(state, item, site).map(Some),
            None => usage::charge_work(state, 1).map(|()| is_harmless(item, site).then(|| item.clone())),
        };
        if site.taint.is_trusted() {
            Ok(Some(value.clone()))
        } else if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
            let items = value.try_iter()?.map(|item| hide_item(&item)).collect::<Result<Option<Vec<_>>, _>>()?;
            Ok(items.map(Value::from))
        } else {
            hide_item(value)
        }
    }

    fn hide_text(&mut self, state: &State, value: &Value, site: Site) -> Result<Value, Error> {
        let text = value.as_str().unwrap_or_default();
        let whole = |is_quoted| vec![Insertion { range: 0..text.len(), site, is_quoted, is_list_of_names: false }];
        let parts = match self.known.get(&text.as_ptr().addr()) {
            Some((_, Origin::Parts(parts))) => parts.clone(),
            Some((_, Origin::Quote)) => whole(true),
            None => whole(false),
        };
        charge(state, text, parts.len())?;
        let (mut hidden, mut copied) = (String::new(), 0);
        for part in parts {
            hidden += &format!("{}{DELIMITER}{}{DELIMITER}", &text[copied..part.range.start], self.set_aside.len());
            copied = part.range.end;
            self.set_aside.push((value.clone(), part));
        }
        Ok((hidden + &text[copied..]).into())
    }

    /// Replaces each placeholder with its part. Returns `None` for a stray delimiter, or a text longer than `limit`.
    fn put_back(&self, hidden: &str, limit: usize) -> Option<(String, Vec<Insertion>)> {
        if self.set_aside.is_empty() {
            return Some((hidden.to_owned(), Vec::new()));
        }
        let (mut text, mut parts) = (String::new(), Vec::new());
        for (index, piece) in hidden.split(DELIMITER).enumerate() {
            if index % 2 == 0 {
                text.push_str(piece);
            } else {
                let (value, part) = self.set_aside.get(piece.parse::<usize>().ok()?)?;
                parts.push(Insertion { range: text.len()..text.len() + part.range.len(), ..*part });
                text.push_str(&value.as_str()?[part.range.clone()]);
            }
            if text.len() > limit {
                return None;
            }
        }
        Some((text, parts))
    }

    fn keep(&mut self, state: &State, text: &str, is_safe: bool, origin: Origin) -> Result<Value, Error> {
        charge(state, text, if let Origin::Parts(parts) = &origin { parts.len() } else { 0 })?;
        Ok(self.insert(text, is_safe, origin))
    }

    /// Both ways of making the value put even a short text on the heap, where it has an address.
    fn insert(&mut self, text: &str, is_safe: bool, origin: Origin) -> Value {
        let value = if is_safe { Value::from_safe_string(text.to_owned()) } else { Arc::<str>::from(text).into() };
        self.known.insert(value.as_str().unwrap_or_default().as_ptr().addr(), (value.clone(), origin));
        value
    }
}

fn charge(state: &State, text: &str, parts: usize) -> Result<(), Error> {
    usage::charge_work(state, WORK_PER_PART * (1 + parts as u64) + (text.len() / BYTES_PER_WORK) as u64)
}
