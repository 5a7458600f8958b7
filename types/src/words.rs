//! Declares enums whose variants each have one word, for text, JSON and parsing.

/// The first variant is the default.
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident {
        $(#[$first_meta:meta])* $first:ident = $first_word:literal,
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)*
    }) => {
        exhaustive! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
            pub enum $name {
                $(#[$first_meta])* #[default] #[serde(rename = $first_word)] $first,
                $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)*
            }
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[$name] = &[$name::$first, $($name::$variant,)*];

            /// The word for it in text and JSON.
            pub fn as_str(self) -> &'static str {
                match self {
                    $name::$first => $first_word,
                    $($name::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = crate::Refusal;

            fn from_str(text: &str) -> Result<$name, crate::Refusal> {
                let wanted = text.trim().to_ascii_lowercase().replace('-', "_");
                $name::ALL.iter().copied().find(|word| word.as_str() == wanted).ok_or_else(|| {
                    let words = [$first_word, $($word,)*].join(", ");
                    crate::Refusal::invalid(format!("{wanted:?} is not one of: {words}"))
                })
            }
        }
    };
}
