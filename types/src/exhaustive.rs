//! Lets Leasehand's own crates take the SDK's types apart exhaustively.
//!
//! The SDK's types are `#[non_exhaustive]`, so every other crate must match them with `..` or `_`, and would pass over
//! a new field or variant in silence. A type that is defined inside `exhaustive!` gets a *twin*, which has the same
//! fields or variants and no such mark. Code that must deal with all of a type goes through its twin, and so stops
//! compiling when the type grows:
//!
//! ```
//! use leasehand_types::Lock;
//! use leasehand_types::exhaustive::{Exhaustive, Twin};
//!
//! let Twin::<Lock> { name, limit } = Lock::new("repo", 3).into_twin();
//! assert_eq!(Lock::from_twin(Twin::<Lock> { name, limit }), Lock::new("repo", 3));
//! ```
//!
//! Never answer such an error with `..` or `_ =>`, as the compiler suggests. If the new field does not matter at that
//! place, name it as `field: _`.

/// The type with the same fields or variants as `T` that any crate can match and build in full.
pub type Twin<T> = <T as Exhaustive>::Twin;

/// A struct with a mutable reference to each field of `T`, under the field's name.
pub type FieldsMut<'a, T> = <T as ExhaustiveStruct>::FieldsMut<'a>;

/// A struct or enum that has a [`Twin`].
pub trait Exhaustive {
    type Twin;

    fn into_twin(self) -> Self::Twin;
    fn from_twin(twin: Self::Twin) -> Self;
}

/// A struct whose fields can all be borrowed at once, by code that fills it in.
pub trait ExhaustiveStruct {
    type FieldsMut<'a>
    where
        Self: 'a;

    fn fields_mut(&mut self) -> Self::FieldsMut<'_>;
}

/// Defines a struct or an enum exactly as it is written, and gives it a twin.
///
/// A struct's fields must all be public. A variant may have nothing, one unnamed value, or named fields.
macro_rules! exhaustive {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        const _: () = {
            pub struct Twin {
                $(pub $field: $type,)*
            }

            pub struct FieldsMut<'a> {
                $(pub $field: &'a mut $type,)*
            }

            #[doc(hidden)]
            impl $crate::exhaustive::Exhaustive for $name {
                type Twin = Twin;

                fn into_twin(self) -> Twin {
                    Twin { $($field: self.$field,)* }
                }

                fn from_twin(twin: Twin) -> $name {
                    $name { $($field: twin.$field,)* }
                }
            }

            #[doc(hidden)]
            impl $crate::exhaustive::ExhaustiveStruct for $name {
                type FieldsMut<'a> = FieldsMut<'a>;

                fn fields_mut(&mut self) -> FieldsMut<'_> {
                    FieldsMut { $($field: &mut self.$field,)* }
                }
            }
        };
    };
    ($(#[$meta:meta])* pub enum $name:ident {$(
        $(#[$variant_meta:meta])*
        $variant:ident $(($value:ty))? $({ $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? })?,
    )*}) => {
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* $variant $(($value))? $({ $($(#[$field_meta])* $field: $type,)* })?,)*
        }

        const _: () = {
            pub enum Twin {
                $($variant $(($value))? $({ $($field: $type,)* })?,)*
            }

            #[doc(hidden)]
            impl $crate::exhaustive::Exhaustive for $name {
                type Twin = Twin;

                fn into_twin(self) -> Twin {
                    match self {$(
                        $name::$variant $((exhaustive!(@bind value: $value)))? $({ $($field,)* })? =>
                            Twin::$variant $((exhaustive!(@bind value: $value)))? $({ $($field,)* })?,
                    )*}
                }

                fn from_twin(twin: Twin) -> $name {
                    match twin {$(
                        Twin::$variant $((exhaustive!(@bind value: $value)))? $({ $($field,)* })? =>
                            $name::$variant $((exhaustive!(@bind value: $value)))? $({ $($field,)* })?,
                    )*}
                }
            }
        };
    };
    // An optional part of a macro's output must mention what it depends on. This mentions the type, and gives the name.
    (@bind $binding:ident: $type:ty) => {
        $binding
    };
}
