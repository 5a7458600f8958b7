//! Converts between the model's types and their proto forms.
//!
//! A field or variant that only one side has is a compile error here. So a conversion never starts from `default()`,
//! and has no `..` or `_ =>`. The SDK's types are `#[non_exhaustive]`, and are converted through their
//! [twins](leasehand_types::exhaustive).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_types::{AttemptId, ControllerId, Epoch, HostName, JobKey, Moment, RunId, SessionId, Term, Timestamp};

/// A model type whose proto form is `P`.
pub trait Wire<P>: Sized {
    /// Makes the proto form.
    fn to_wire(self) -> P;
    /// Checks a proto form that came from outside.
    fn from_wire(wire: P) -> Result<Self, WireError>;
}

/// A message that does not stand for a value of the model.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{problem}", path.iter().rev().map(|field| format!("{field}: ")).collect::<String>())]
pub struct WireError {
    /// The fields that lead to the fault, innermost first.
    path: Vec<&'static str>,
    problem: String,
}

impl WireError {
    fn new(problem: impl ToString) -> WireError {
        WireError { path: Vec::new(), problem: problem.to_string() }
    }

    fn unset() -> WireError {
        WireError::new("it is not set, or is of a kind that only a newer version knows")
    }

    fn within(mut self, field: &'static str) -> WireError {
        self.path.push(field);
        self
    }
}

impl From<WireError> for tonic::Status {
    fn from(error: WireError) -> tonic::Status {
        tonic::Status::invalid_argument(error.to_string())
    }
}

/// Pairs a struct with a message, field by field. `field = other` renames. An absent message is the default.
///
/// `sdk` goes before a struct that is `#[non_exhaustive]`. Each direction builds its result with a struct literal, so a
/// field of either side that is not listed is reported as missing. Each pair also gets a round-trip test, which has the
/// struct's name. `and field = (one, other)` after the list pairs one field of the struct with two of the message.
macro_rules! message {
    (sdk $model:ident => $wire:ty { $($field:ident $(= $renamed:ident)?),* $(,)? }
        $(and $split:ident = ($one:ident, $other:ident))?
    ) => {
        message!(@paired $model => $wire { $(($field $($renamed)? $field))* } [$($split $one $other)?]
            through leasehand_types::exhaustive::Twin<$model>,
            leasehand_types::exhaustive::Exhaustive::into_twin,
            leasehand_types::exhaustive::Exhaustive::from_twin);
    };
    ($model:ident => $wire:ty { $($field:ident $(= $renamed:ident)?),* $(,)? }) => {
        message!(@paired $model => $wire { $(($field $($renamed)? $field))* } []
            through $model, std::convert::identity, std::convert::identity);
    };
    (@paired $model:ident => $wire:ty { $(($field:ident $name:ident $($unused:ident)?))* }
        [$($split:ident $one:ident $other:ident)?] through $fields:ty, $into_fields:path, $from_fields:path
    ) => {
        #[test]
        #[allow(non_snake_case)]
        fn $model() {
            $crate::wire::round_trip::check_struct::<$model, $wire>();
        }

        impl Wire<$wire> for $model {
            fn to_wire(self) -> $wire {
                type Message = $wire;
                let fields: $fields = $into_fields(self);
                $(let ($one, $other) = fields.$split.to_wire();)?
                Message { $($name: fields.$field.to_wire(),)* $($one, $other)? }
            }

            fn from_wire(wire: $wire) -> Result<Self, WireError> {
                type Fields = $fields;
                Ok($from_fields(Fields {
                    $($field: Wire::from_wire(wire.$name).map_err(|error| error.within(stringify!($name)))?,)*
                    $($split: Wire::from_wire((wire.$one, wire.$other)).map_err(|error| error.within(stringify!($one)))?,)?
                }))
            }
        }

        impl Wire<Option<$wire>> for $model {
            fn to_wire(self) -> Option<$wire> {
                Some(Wire::<$wire>::to_wire(self))
            }

            fn from_wire(wire: Option<$wire>) -> Result<Self, WireError> {
                wire.map_or_else(|| Ok(Self::default()), Wire::<$wire>::from_wire)
            }
        }
    };
}

/// Pairs an enum with a proto enum, variant by variant. `Variant = Other` renames.
///
/// `unset` names the proto's value that stands for no variant. That value and unknown numbers are refused, unless
/// `else` names a variant for them. Both directions match exhaustively, so a variant of either side that is not listed
/// is reported as not covered.
macro_rules! choice {
    ($model:ident => $wire:ty { $($variant:ident $(= $renamed:ident)?),* $(,)? }
        $(unset $unset:ident)? $(else $unknown:ident)?
    ) => {
        choice!(@paired $model => $wire { $(($variant $($renamed)? $variant))* } [$($unset)?] [$($unknown)?]);
    };
    (@paired $model:ident => $wire:ty { $(($variant:ident $name:ident $($unused:ident)?))* }
        [$($unset:ident)?] [$($unknown:ident)?]
    ) => {
        #[test]
        #[allow(non_snake_case)]
        fn $model() {
            $crate::wire::round_trip::check_enum::<_, $wire>($model::ALL);
        }

        impl Wire<i32> for $model {
            fn to_wire(self) -> i32 {
                use leasehand_types::exhaustive::{Exhaustive, Twin};
                match self.into_twin() {
                    $(Twin::<$model>::$variant => <$wire>::$name as i32,)*
                }
            }

            fn from_wire(wire: i32) -> Result<Self, WireError> {
                let known = match <$wire>::try_from(wire) {
                    $(Ok(<$wire>::$name) => Some($model::$variant),)*
                    $(Ok(<$wire>::$unset) => None,)?
                    Err(_) => None,
                };
                known$(.or(Some($model::$unknown)))?.ok_or_else(WireError::unset)
            }
        }
    };
}

mod admin;
mod approval;
mod budget;
mod link;
mod login;
mod notifier;
mod packed_hosts;
mod records;
#[cfg(test)]
mod round_trip;
mod run;
mod secret;
mod stage_records;
mod workflow;

macro_rules! scalar {
    ($($model:ty => $wire:ty: $to:expr, $from:expr;)*) => {$(
        impl Wire<$wire> for $model {
            fn to_wire(self) -> $wire {
                let to: fn($model) -> $wire = $to;
                to(self)
            }

            fn from_wire(wire: $wire) -> Result<Self, WireError> {
                let from: fn($wire) -> Result<$model, WireError> = $from;
                from(wire)
            }
        }
    )*};
}

scalar! {
    bool => bool: |v| v, Ok;
    i32 => i32: |v| v, Ok;
    u32 => u32: |v| v, Ok;
    u64 => u64: |v| v, Ok;
    String => String: |v| v, Ok;
    Bytes => Bytes: |v| v, Ok;
    Duration => u64: |v| v.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX), |v| Ok(Duration::from_millis(v));
    Timestamp => i64: |v| v.0, |v| Ok(Timestamp(v));
    Moment => u64: |v| v.0, |v| Ok(Moment(v));
    Epoch => u64: |v| v.0, |v| Ok(Epoch(v));
    Term => u64: |v| v.0, |v| Ok(Term(v));
    SessionId => u64: |v| v.0, |v| Ok(SessionId(v));
    ControllerId => u64: |v| v.0, |v| Ok(ControllerId(v));
    RunId => String: |v| v.to_string(), |v| v.parse().map_err(WireError::new);
    JobKey => String: |v| v.to_string(), |v| v.parse().map_err(WireError::new);
    AttemptId => String: |v| v.to_string(), |v| v.parse().map_err(WireError::new);
    HostName => String: |v| v.as_str().to_owned(), |v| v.parse().map_err(WireError::new);
}

impl<P, T: Wire<P>> Wire<Option<P>> for Option<T> {
    fn to_wire(self) -> Option<P> {
        self.map(T::to_wire)
    }

    fn from_wire(wire: Option<P>) -> Result<Self, WireError> {
        wire.map(T::from_wire).transpose()
    }
}

impl<P, T: Wire<P>> Wire<Vec<P>> for Vec<T> {
    fn to_wire(self) -> Vec<P> {
        self.into_iter().map(T::to_wire).collect()
    }

    fn from_wire(wire: Vec<P>) -> Result<Self, WireError> {
        wire.into_iter().map(T::from_wire).collect()
    }
}

impl<P, T: Wire<P>> Wire<P> for Box<T> {
    fn to_wire(self) -> P {
        T::to_wire(*self)
    }

    fn from_wire(wire: P) -> Result<Self, WireError> {
        T::from_wire(wire).map(Box::new)
    }
}

impl<P, T: Wire<P> + Clone> Wire<P> for Arc<T> {
    fn to_wire(self) -> P {
        Arc::unwrap_or_clone(self).to_wire()
    }

    fn from_wire(wire: P) -> Result<Self, WireError> {
        T::from_wire(wire).map(Arc::new)
    }
}

impl<K: Ord, P, T: Wire<P>> Wire<BTreeMap<K, P>> for BTreeMap<K, T> {
    fn to_wire(self) -> BTreeMap<K, P> {
        self.into_iter().map(|(key, value)| (key, value.to_wire())).collect()
    }

    fn from_wire(wire: BTreeMap<K, P>) -> Result<Self, WireError> {
        wire.into_iter().map(|(key, value)| Ok((key, T::from_wire(value)?))).collect()
    }
}
